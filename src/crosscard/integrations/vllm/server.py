"""Controls one vLLM server through its development routes."""

from collections.abc import Sequence

import msgspec

from crosscard.errors import CrosscardError, DeadlineError, ProtocolError, UsageError
from crosscard.integrations.vllm import BACKEND
from crosscard.integrations.vllm.control import CONTROL_VERSION, Status
from crosscard.integrations.vllm.scores import prompt_scores
from crosscard.serving.control import Connect, PauseMode, reported_error
from crosscard.serving.http_api import ErrorReply, HttpApi
from crosscard.serving.policy.served import ServedModel, merged
from crosscard.text import printable

_EXTENSION = "crosscard.integrations.vllm.extension.WorkerExtension"


class VLLMControl:
    """The `ServerControl` of a vLLM server."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url = url
        self._api = HttpApi(url, timeout, "vLLM", "VLLM_SERVER_DEV_MODE=1")
        self._timeout = timeout
        self._multimodal = True
        self._left_asleep = False
        self._model_config: dict[str, object] = {}
        self.workers = 0
        self.status: Status
        """The first worker's answer when the server was last inspected."""

    def wait_until_healthy(self, seconds: float) -> None:
        self._api.wait_until_healthy(seconds)

    def inspect(self, pause: PauseMode | None = None) -> None:
        self._api.request("GET", "/is_paused")
        try:
            config = self._api.request("GET", "/server_info?config_format=json")["vllm_config"]
        except ErrorReply:  # as it does in an environment without pip
            config = None
        # Calling a method that the workers lack would put a tensor-parallel server's replies out of step.
        if config is not None:
            backend = (config.get("weight_transfer_config") or {}).get("backend")
            # Any extension may be ours: vLLM takes one class, so users with their own inherit from ours.
            if backend != BACKEND and not config["parallel_config"].get("worker_extension_cls"):
                raise UsageError(self._no_plugin(f"its weight-transfer backend is {backend!r}"))
        try:
            statuses = self._call("crosscard_status")
        except ErrorReply as error:
            raise UsageError(self._no_plugin(str(error))) from None
        self.status = statuses[0]
        if refusal := next((status.refusal for status in statuses if status.refusal), None):
            raise UsageError(printable(f"{self.url}: {refusal}"))
        if pause == "keep" and not self.status.scheduler_sleeps:
            raise UsageError(
                f"pause='keep' needs vLLM 0.22 or later with the crosscard backend, and {self.url} is not that. "
                "Use 'wait' or 'abort'."
            )
        if config is None:
            self.workers = int(self._api.request("GET", "/get_world_size")["world_size"])
            return
        parallel = config["parallel_config"]
        has_peers = parallel.get("data_parallel_external_lb") or parallel.get("data_parallel_hybrid_lb")
        self.workers = len(statuses) * int(parallel["data_parallel_size_local" if has_peers else "data_parallel_size"])
        self._model_config = config["model_config"]
        self._multimodal = config["model_config"].get("multimodal_config", True) is not None

    def prepare(self, request: Connect, timeout: float) -> ServedModel | None:
        statuses = self._call("crosscard_prepare", msgspec.json.encode(request).decode(), timeout=timeout)
        return merged([status.model for status in statuses])

    def score(self, tokens: Sequence[int]) -> list[float]:
        return prompt_scores(self._api, self._model_config, tokens)

    def update(self, timeout: float) -> list[Status]:
        statuses = self._call("crosscard_update", timeout=timeout)
        self._left_asleep = bool(statuses[0].asleep)
        return statuses

    def is_resumable(self) -> bool:
        # With its KV cache still asleep, a server is resumed by whoever wakes that.
        return not (self.status.scheduler_sleeps and self._left_asleep)

    def is_paused(self) -> bool:
        return bool(self._api.request("GET", "/is_paused")["is_paused"])

    def is_fit_to_run(self) -> bool:
        return not any(status.torn or status.asleep for status in self._call("crosscard_status"))

    def pause(self, mode: PauseMode) -> None:
        try:
            if self.status.scheduler_sleeps:
                # The same pause as /pause, without its fixed 20 ms sleep and its refusal of new requests (0.35).
                self._api.request("POST", f"/sleep?level=0&mode={mode}")
            else:
                older = "" if mode != "wait" else "&wait_for_inflight_requests=true"  # 0.14 has no modes
                self._api.request("POST", f"/pause?mode={mode}&clear_cache=true{older}")
        except DeadlineError:
            raise DeadlineError(
                f"The server at {self.url} did not pause within {self._timeout:g} s. It is stuck, or its requests "
                "run for longer: raise the timeout, or pause with 'abort' or 'keep'."
            ) from None

    def clear_caches(self) -> None:
        """Requests kept through the pause start again from their tokens."""
        reply = self._api.request("POST", "/reset_prefix_cache?reset_running_requests=true&reset_external=true")
        if reply is not None and not reply.get("success", True):
            raise CrosscardError(
                f"The server at {self.url} could not clear its prefix cache, so no weights were sent. See its log."
            )
        if self._multimodal and self.status.scheduler_sleeps:
            self._api.request("POST", "/reset_encoder_cache")

    def resume(self, timeout: float | None = None) -> None:
        route = "/wake_up?tags=scheduling" if self.status.scheduler_sleeps else "/resume"
        self._api.request("POST", route, timeout=timeout)

    def _no_plugin(self, detail: str) -> str:
        return (
            f"The server at {self.url} does not use crosscard ({detail}). Install crosscard beside vLLM, and start it "
            f"""with --weight-transfer-config '{{"backend": "crosscard"}}', or, before vLLM 0.22, with """
            f"--worker-extension-cls {_EXTENSION}."
        )

    def _call(self, method: str, *args: str, timeout: float | None = None) -> list[Status]:
        """Call every worker. Under data parallelism, only the first engine's workers are heard."""
        results = self._api.request("POST", "/collective_rpc", {"method": method, "args": args}, timeout)["results"]
        if (theirs := results[0].get("control_version")) != CONTROL_VERSION:
            raise ProtocolError(
                f"The server at {self.url} speaks version {theirs!r} of crosscard's control protocol, and this "
                f"trainer version {CONTROL_VERSION}. Install the same crosscard in both environments."
            )
        statuses = msgspec.convert(results, list[Status])
        for status in statuses:
            if status.error is not None:
                raise reported_error(self.url, *status.error)
        return statuses
