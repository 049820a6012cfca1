"""HTTP requests to a server. None is retried, redirected or sent through a proxy."""

import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from http.client import HTTPException
from typing import NamedTuple
from urllib.parse import urlsplit

from urllib3 import exceptions
from urllib3.connection import HTTPConnection, HTTPSConnection

_MAX_REPLY_BYTES = 16 << 20
_LATE_BYTES = 128


class Reply(NamedTuple):
    """A server's answer, whatever its status."""

    status: int
    content: bytes


def request(
    method: str,
    url: str,
    timeout: float,
    *,
    json: bytes | Callable[[], bytes] | None = None,
    key: str | None = None,
    verify: bool = True,
    while_waiting: Callable[[socket.socket], AbstractContextManager[object]] = nullcontext,
) -> Reply:
    """Make one request. Raises `TimeoutError` when a step takes over `timeout`, and else `ConnectionError`.

    A function as `json` is called once the rest of the request has gone, and may wait. So a server has a short request
    read and routed, and needs only its body to act.

    `while_waiting` surrounds the wait for the answer, and can end it by shutting the socket down.
    """
    parts = urlsplit(url)
    host, target = parts.hostname or "", f"{parts.path}?{parts.query}" if parts.query else parts.path
    # A connection for each request: a server may close a kept one just as it is used, and only a retry mends that.
    if parts.scheme == "https":
        checks = "CERT_REQUIRED" if verify else "CERT_NONE"
        connection: HTTPConnection = HTTPSConnection(host, parts.port or 443, timeout=timeout, cert_reqs=checks)
    else:
        connection = HTTPConnection(host, parts.port or 80, timeout=timeout)
    try:
        with closing(connection):
            headers = {"Content-Type": "application/json"}
            if key:
                headers["Authorization"] = f"Bearer {key}"
            if callable(json):
                headers["Content-Length"] = str(_LATE_BYTES)
            connection.request(method, target, _late(json) if callable(json) else json, headers, preload_content=False)
            with while_waiting(connection.sock):
                response = connection.getresponse()
            with response:
                return Reply(response.status, response.read(_MAX_REPLY_BYTES, decode_content=False))
    except exceptions.NewConnectionError as error:  # which urllib3 counts as a timeout
        raise ConnectionError(str(error.__cause__ or error)) from error
    except (TimeoutError, exceptions.TimeoutError) as error:
        raise TimeoutError(str(error)) from error
    except (OSError, HTTPException, exceptions.HTTPError) as error:
        raise ConnectionError(str(error)) from error


def _late(json: Callable[[], bytes]) -> Iterator[bytes]:
    yield json().ljust(_LATE_BYTES)
