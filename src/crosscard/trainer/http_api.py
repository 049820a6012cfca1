"""A server's JSON routes, with each way that a request can fail turned into crosscard's errors."""

from typing import Any

import msgspec

from crosscard import http_client
from crosscard.errors import DeadlineError, PeerLostError, ProtocolError
from crosscard.redaction import Secrets
from crosscard.text import printable
from crosscard.trainer import keys


class ErrorReply(PeerLostError):
    """The server answered with an error status."""

    status = 0


class HttpApi:
    """The routes under `url`. `key` goes with each request, and `key_variable` is where a user would set it."""

    def __init__(self, url: str, timeout: float, key: str | None, key_variable: str) -> None:
        self._url, self._timeout, self._key, self._key_variable = url, timeout, key, key_variable
        self._secrets = Secrets([key or ""])  # a proxy may echo headers
        self.url = self._secrets.hide(url)

    def request(self, method: str, path: str, body: object = None, timeout: float | None = None) -> Any:
        """The decoded answer."""
        timeout, payload = timeout or self._timeout, None if body is None else msgspec.json.encode(body)
        try:
            status, content = http_client.request(method, self._url + path, timeout, json=payload, key=self._key)
        except TimeoutError:
            raise DeadlineError(
                f"The server at {self.url} did not answer {path} within {timeout:g} s. See its log."
            ) from None
        except ConnectionError as lost:
            raise PeerLostError(
                f"No answer from the server at {self.url} to {path} ({printable(str(lost))}). Check that it runs."
            ) from None
        if status == 401:
            raise keys.refused(self.url, self._key, self._key_variable)
        if status != 200:
            detail = printable(self._secrets.hide(content[:4096].decode(errors="replace"))[:300])
            error = ErrorReply(f"The server at {self.url} answered {path} with {status}: {detail}")
            error.status = status
            raise error
        try:
            return msgspec.json.decode(content)
        except msgspec.DecodeError:
            raise ProtocolError(f"{self.url} did not answer {path} with JSON. Check that it is the server.") from None
