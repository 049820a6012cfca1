"""Controls one vLLM server through its development routes."""

from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from crosscard.errors import CrosscardError, DeadlineError, ProtocolError, UsageError
from crosscard.integrations import patching
from crosscard.integrations.vllm import BACKEND
from crosscard.integrations.vllm.control import CONTROL_VERSION, Status
from crosscard.integrations.vllm.scores import Scorer
from crosscard.policy.adapter import Probe, Probed
from crosscard.policy.base import BaseAnswer, BaseQuery, joined
from crosscard.policy.served import ServedModel, merged
from crosscard.protocol import Connect, Cue, Decoded, PauseMode, fallback_of, reported_error
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.messages import Resumed, rows_of
from crosscard.text import printable
from crosscard.trainer.http_api import ErrorReply, HttpApi
from crosscard.trainer.steps import CommitInSteps

T = TypeVar("T")

_EXTENSION = "crosscard.integrations.vllm.extension.WorkerExtension"


class VLLMControl:
    """The `ServerControl` of a vLLM server."""

    def __init__(self, url: str, timeout: float, api_key: str | None = None) -> None:
        self.url = url
        self._api = HttpApi(url, timeout, "vLLM", "VLLM_SERVER_DEV_MODE=1", api_key)
        self._timeout = timeout
        self._multimodal = True
        self._left_asleep = False
        self._model_config: dict[str, Any] = {}
        self._steps = CommitInSteps(self)
        self._engine_commits = self.commits_by_socket = False
        self.workers, self.context = 0, 1 << 20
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
        self._engine_commits = False
        if config is None:
            self.workers = int(self._api.request("GET", "/get_world_size")["world_size"])
        else:
            self._read_config(config, len(statuses))
        if pause in ("keep", "continue") and not (self.status.scheduler_sleeps or self._engine_commits):
            raise UsageError(
                f"pause={pause!r} needs vLLM 0.21 or later, and with data parallelism the crosscard backend. "
                f"{self.url} is not that. Use 'wait' or 'abort'."
            )

    def _read_config(self, config: dict[str, Any], engine_workers: int) -> None:
        parallel = config["parallel_config"]
        has_peers = parallel.get("data_parallel_external_lb") or parallel.get("data_parallel_hybrid_lb")
        self.workers = engine_workers * int(parallel["data_parallel_size_local" if has_peers else "data_parallel_size"])
        # Data-parallel engines pause and resume by agreement, which only vLLM's own routes see through.
        alone = parallel["data_parallel_size"] == 1
        self._engine_commits = alone and self.status.patches.get("commit") == patching.APPLIED
        self._model_config = config["model_config"]
        self.context = self._model_config.get("max_model_len", self.context)
        self._multimodal = config["model_config"].get("multimodal_config", True) is not None

    def prepare(self, request: Connect, timeout: float) -> ServedModel | None:
        statuses = self._call("crosscard_prepare", msgspec.json.encode(request).decode(), timeout=timeout)
        self.commits_by_socket = self._engine_commits and len(statuses) == 1 and statuses[0].reaches_engine
        return merged([status.model for status in statuses])

    def policy_name(self) -> str | None:
        room = self.status.adapter and self.statuses()[0].adapter
        return room.name if room and room.in_use else None

    def score(self, tokens: Sequence[int], adapter: str | None) -> list[float]:
        return Scorer(self._api, self._model_config).score(tokens, adapter)

    def decode(self, prompt: Sequence[int], count: int, adapter: str | None, seed: int) -> Decoded:
        return Scorer(self._api, self._model_config).decode(prompt, count, adapter, seed)

    def halt(self, why: str) -> None:
        self._call("crosscard_condemn", why)
        self.pause("abort")

    def write_probe(self, probe: Probe) -> Probed:
        replies = self._replies("crosscard_probe", probe, Probed)
        obstacle = next((printable(f"{self.url}: {each.obstacle}") for each in replies if each.obstacle), None)
        return Probed(obstacle, [layer for each in replies for layer in each.silent])

    def read_base(self, query: BaseQuery) -> BaseAnswer:
        replies = self._replies("crosscard_read_base", query, BaseAnswer)
        return joined(replies, partial=len(replies) < self.workers)

    def _replies(self, method: str, question: object, kind: type[T]) -> list[T]:
        statuses = self._call(method, msgspec.json.encode(question).decode())
        return [msgspec.json.decode(status.reply, type=kind) for status in statuses]

    def base_name(self) -> str:
        """The `model` of a request that generates from the server's own weights."""
        return str(self._api.request("GET", "/v1/models")["data"][0]["id"])

    def statuses(self) -> list[Status]:
        """What each worker says now."""
        return self._call("crosscard_status")

    def read_back(self, manifest: Sequence[TensorSpec]) -> list[Status]:
        """Each worker's status, with its `readings` of these tensors."""
        return self._call("crosscard_read_back", msgspec.json.encode(rows_of(manifest)).decode())

    def probe(self) -> None:
        self._api.request("GET", "/health")
        if self.workers:  # so it has the method
            self._call("crosscard_status")

    def commit(self, pause: PauseMode | None, cue: Cue, timeout: float) -> Resumed | None:
        if pause is None or not self._engine_commits:
            return self._steps.commit(pause, cue, timeout)

        def call() -> dict[str, object]:
            return {"method": "crosscard_commit", "args": [pause]} if cue.wait() else {"method": "crosscard_status"}

        statuses = self._statuses(self._api.request("POST", "/collective_rpc", call, timeout))
        return Resumed(statuses[0].pause_seconds, statuses[0].drain_seconds, fallback_of(statuses))

    def restore(self, timeout: float) -> None:
        if self._engine_commits:
            self._call("crosscard_restore", timeout=timeout)
        self._steps.restore(timeout)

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
        mode = "keep" if mode == "continue" else mode  # vLLM's routes cannot spare a running request's cache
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
        return self._statuses(self._api.request("POST", "/collective_rpc", {"method": method, "args": args}, timeout))

    def _statuses(self, reply: Any) -> list[Status]:
        results = reply["results"]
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
