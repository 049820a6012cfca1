"""A server's JSON routes, with each way that a request can fail turned into crosscard's errors."""

import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import msgspec
from urllib3.util import wait_for_read

from crosscard import http_client
from crosscard.errors import CrosscardError, DeadlineError, PeerLostError, ProtocolError, UsageError
from crosscard.text import printable
from crosscard.trainer import keys

_POLL_SECONDS = 0.25
_PROMPT_SECONDS = 0.05
_WATCH_SECONDS = 1.0


class ErrorReply(PeerLostError):
    """The server answered with an error status."""

    status = 0


class HttpApi:
    """The routes under `url`. `product` names what should be there, and `routes_switch` what turns its routes on.

    `key` goes with each request. `key_variable` is where a user would set it.
    """

    def __init__(
        self,
        url: str,
        timeout: float,
        product: str,
        routes_switch: str,
        key: str | None = None,
        key_variable: str = "VLLM_API_KEY",
    ) -> None:
        self.url = url
        self._key, self._key_variable = key, key_variable
        self._timeout = timeout
        self._product, self._routes_switch = product, routes_switch

    def wait_until_healthy(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            try:
                self.request("GET", "/health")
                return
            except PeerLostError:
                if time.monotonic() + _POLL_SECONDS >= deadline:
                    raise
            time.sleep(_POLL_SECONDS)

    def request(self, method: str, path: str, body: object = None, timeout: float | None = None) -> Any:
        """The decoded answer, or None for an empty one. A function as `body` gives it late; see `http_client`."""
        timeout = timeout or self._timeout
        route = path.partition("?")[0]
        encode = msgspec.json.encode
        payload = None if body is None else (lambda: encode(body())) if callable(body) else encode(body)
        watch = nullcontext if route == "/health" else self._watching
        try:
            status, content = http_client.request(
                method, self.url + path, timeout, json=payload, key=self._key, while_waiting=watch
            )
        except TimeoutError:
            raise DeadlineError(
                f"The server at {self.url} did not answer {route} within {timeout:g} s. See its log."
            ) from None
        except ConnectionError as lost:
            raise PeerLostError(
                f"No answer from the server at {self.url} to {route} ({printable(str(lost))}). Check that it runs."
            ) from None
        if status == 401:
            raise keys.refused(self.url, self._key, self._key_variable)
        if status == 404:
            raise UsageError(
                f"The server at {self.url} has no {route} route. Check that it is {self._product}, and start it with "
                f"{self._routes_switch}."
            )
        if status != 200:
            told = content.replace(self._key.encode(), b"***") if self._key else content  # a proxy may echo headers
            detail = printable(told[:300].decode(errors="replace"))
            error = ErrorReply(f"The server at {self.url} answered {route} with {status}: {detail}")
            error.status = status
            raise error
        try:
            return msgspec.json.decode(content) if content else None
        except msgspec.DecodeError:
            raise ProtocolError(
                f"{self.url} did not answer {route} with JSON. Check that it is {self._product}."
            ) from None

    @contextmanager
    def _watching(self, waiting: socket.socket) -> Iterator[None]:
        """End a wait on `waiting` if the server stops being healthy. It may never answer for an engine that died."""
        # A prompt answer is spared the cost of a thread. Under TLS, what is there to read may not be the answer.
        if not isinstance(waiting, ssl.SSLSocket) and wait_for_read(waiting, _PROMPT_SECONDS):
            yield
            return
        answered = threading.Event()

        def watch() -> None:
            while not answered.wait(_WATCH_SECONDS):
                try:
                    self.request("GET", "/health", timeout=_WATCH_SECONDS)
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
