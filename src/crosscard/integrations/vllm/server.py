"""The control routes of one vLLM server. No request is retried, redirected or sent through a proxy."""

import http.client
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Literal
from urllib.parse import urlsplit

import msgspec

from crosscard import errors
from crosscard.errors import CrosscardError, DeadlineError, PeerLostError, ProtocolError, UsageError
from crosscard.integrations.vllm import BACKEND
from crosscard.integrations.vllm.control import CONTROL_VERSION, Connect, Status
from crosscard.text import printable

PauseMode = Literal["wait", "keep", "abort"]

_EXTENSION = "crosscard.integrations.vllm.extension.WorkerExtension"
_MAX_REPLY_BYTES = 16 << 20
_POLL_SECONDS = 0.25
_WATCH_SECONDS = 1.0


def server_urls(url: str | Sequence[str] | None = None) -> list[str]:
    """The URLs in `url`, or else in CROSSCARD_SERVER_URL, each in one form. Commas separate several."""
    if url is None:
        url = os.environ.get("CROSSCARD_SERVER_URL", "")
    return [_checked(each.strip()) for each in (url.split(",") if isinstance(url, str) else url) if each.strip()]


def _checked(typed: str) -> str:
    url = (typed if "://" in typed else f"http://{typed}").rstrip("/").removesuffix("/v1")
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.hostname and parts.port != 0 and parts.scheme in ("http", "https"):
            return url
    raise UsageError(f"{typed!r} is not a server's URL. Give one such as http://127.0.0.1:8000.")


class Server:
    def __init__(self, url: str, timeout: float) -> None:
        self.url = url
        self._parts = urlsplit(url)
        self._timeout = timeout
        self._multimodal = True
        self.workers = 0
        self.status: Status
        """The first worker's answer when the server was last inspected."""

    def wait_until_healthy(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            try:
                self._request("GET", "/health")
                return
            except PeerLostError:
                if time.monotonic() + _POLL_SECONDS >= deadline:
                    raise
            time.sleep(_POLL_SECONDS)

    def inspect(self) -> None:
        """Learn how many workers there are, and refuse a server that cannot take part."""
        self._request("GET", "/is_paused")
        try:
            config = self._request("GET", "/server_info?config_format=json")["vllm_config"]
        except _ServerError:  # as it does in an environment without pip
            config = None
        # Calling a method that the workers lack would put a tensor-parallel server's replies out of step.
        if config is not None:
            backend = (config.get("weight_transfer_config") or {}).get("backend")
            # Any extension may be ours: vLLM takes one class, so users with their own inherit from ours.
            if backend != BACKEND and not config["parallel_config"].get("worker_extension_cls"):
                raise UsageError(self._no_plugin(f"its weight-transfer backend is {backend!r}"))
        try:
            statuses = self._call("crosscard_status")
        except _ServerError as error:
            raise UsageError(self._no_plugin(str(error))) from None
        self.status = statuses[0]
        if config is None:
            self.workers = int(self._request("GET", "/get_world_size")["world_size"])
            return
        parallel = config["parallel_config"]
        has_peers = parallel.get("data_parallel_external_lb") or parallel.get("data_parallel_hybrid_lb")
        self.workers = len(statuses) * int(parallel["data_parallel_size_local" if has_peers else "data_parallel_size"])
        self._multimodal = config["model_config"].get("multimodal_config", True) is not None

    def prepare(self, request: Connect, timeout: float) -> None:
        self._call("crosscard_prepare", msgspec.json.encode(request).decode(), timeout=timeout)

    def update(self, timeout: float) -> list[Status]:
        return self._call("crosscard_update", timeout=timeout)

    def is_paused(self) -> bool:
        return bool(self._request("GET", "/is_paused")["is_paused"])

    def is_fit_to_run(self) -> bool:
        """Whether the weights are whole, and all memory is awake."""
        return not any(status.torn or status.asleep for status in self._call("crosscard_status"))

    def pause(self, mode: PauseMode) -> None:
        try:
            if self.status.scheduler_sleeps:
                # The same pause as /pause, without its fixed 20 ms sleep and its refusal of new requests (0.35).
                self._request("POST", f"/sleep?level=0&mode={mode}")
            else:
                older = "" if mode != "wait" else "&wait_for_inflight_requests=true"  # 0.14 has no modes
                self._request("POST", f"/pause?mode={mode}&clear_cache=true{older}")
        except DeadlineError:
            raise DeadlineError(
                f"The server at {self.url} did not pause within {self._timeout:g} s. It is stuck, or its requests "
                "run for longer: raise the timeout, or pause with 'abort' or 'keep'."
            ) from None

    def clear_caches(self) -> None:
        """Forget what the old weights computed. Requests kept through the pause start again from their tokens."""
        reply = self._request("POST", "/reset_prefix_cache?reset_running_requests=true&reset_external=true")
        if reply is not None and not reply.get("success", True):
            raise CrosscardError(
                f"The server at {self.url} could not clear its prefix cache, so no weights were sent. See its log."
            )
        if self._multimodal and self.status.scheduler_sleeps:
            self._request("POST", "/reset_encoder_cache")

    def resume(self, timeout: float | None = None) -> None:
        self._request("POST", "/wake_up?tags=scheduling" if self.status.scheduler_sleeps else "/resume", None, timeout)

    def _no_plugin(self, detail: str) -> str:
        return (
            f"The server at {self.url} does not use crosscard ({detail}). Install crosscard beside vLLM, and start it "
            f"""with --weight-transfer-config '{{"backend": "crosscard"}}', or, where vLLM lacks that flag, with """
            f"--worker-extension-cls {_EXTENSION}."
        )

    def _call(self, method: str, *args: str, timeout: float | None = None) -> list[Status]:
        """Call every worker. Under data parallelism, only the first engine's workers are heard."""
        results = self._request("POST", "/collective_rpc", {"method": method, "args": args}, timeout)["results"]
        if (theirs := results[0].get("control_version")) != CONTROL_VERSION:
            raise ProtocolError(
                f"The server at {self.url} speaks version {theirs!r} of crosscard's control protocol, and this "
                f"trainer version {CONTROL_VERSION}. Install the same crosscard in both environments."
            )
        statuses = msgspec.convert(results, list[Status])
        for status in statuses:
            if status.error is not None:
                name, message = status.error
                kind = vars(errors).get(name)
                known = isinstance(kind, type) and issubclass(kind, CrosscardError)
                text = printable(f"{self.url}: {message}" if known else f"{self.url}: {name}: {message}")
                raise kind(text) if known else CrosscardError(text)  # type: ignore[misc]
        return statuses

    @contextmanager
    def _watching(self, waiting: socket.socket) -> Iterator[None]:
        """End a wait on `waiting` if the server stops being healthy. vLLM never answers for an engine that has died."""
        answered = threading.Event()

        def watch() -> None:
            while not answered.wait(_WATCH_SECONDS):
                try:
                    self._request("GET", "/health", timeout=_WATCH_SECONDS)
                except PeerLostError:
                    with suppress(OSError):
                        waiting.shutdown(socket.SHUT_RDWR)
                    return
                except CrosscardError:  # busy or frozen, which the request's own deadline covers
                    pass

        threading.Thread(target=watch, name="crosscard-watch", daemon=True).start()
        try:
            yield
        finally:
            answered.set()

    def _request(self, method: str, path: str, body: object = None, timeout: float | None = None) -> Any:
        timeout = timeout or self._timeout
        route = path.partition("?")[0]
        kind = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
        connection = kind(self._parts.netloc.rpartition("@")[2], timeout=timeout)
        try:
            payload = None if body is None else msgspec.json.encode(body)
            connection.request(method, self._parts.path + path, payload, {"Content-Type": "application/json"})
            with nullcontext() if route == "/health" else self._watching(connection.sock):
                response = connection.getresponse()
            content = response.read(_MAX_REPLY_BYTES)
        except TimeoutError:
            raise DeadlineError(
                f"The server at {self.url} did not answer {route} within {timeout:g} s. See its log."
            ) from None
        except (OSError, http.client.HTTPException) as error:
            raise PeerLostError(
                f"No answer from the server at {self.url} to {route} ({printable(str(error))}). Check that it runs."
            ) from None
        finally:
            connection.close()
        if response.status == 404:
            raise UsageError(
                f"The server at {self.url} has no {route} route. Check that it is vLLM, and start it with "
                "VLLM_SERVER_DEV_MODE=1."
            )
        if response.status != 200:
            detail = printable(content[:300].decode(errors="replace"))
            raise _ServerError(f"The server at {self.url} answered {route} with {response.status}: {detail}")
        try:
            return msgspec.json.decode(content) if content else None
        except msgspec.DecodeError:
            raise ProtocolError(f"{self.url} did not answer {route} with JSON. Check that it is vLLM.") from None


class _ServerError(PeerLostError):
    """The server answered with an error status."""
