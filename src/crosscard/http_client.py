"""HTTP requests to a server. None is retried, redirected or sent through a proxy."""

from typing import NamedTuple

import urllib3
from urllib3 import exceptions

_MAX_REPLY_BYTES = 256 << 20


class Reply(NamedTuple):
    """A server's answer, whatever its status."""

    status: int
    content: bytes


def request(
    method: str, url: str, timeout: float, *, json: bytes | None = None, key: str | None = None, verify: bool = True
) -> Reply:
    """Make one request. Raises `TimeoutError` when a step takes over `timeout`, and else `ConnectionError`."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    # A connection for each request: a server may close a kept one just as it is used, and only a retry mends that.
    try:
        with urllib3.PoolManager(timeout=timeout, cert_reqs="CERT_REQUIRED" if verify else "CERT_NONE") as pool:
            if not verify:
                urllib3.disable_warnings(exceptions.InsecureRequestWarning)
            with pool.request(method, url, json, headers=headers, retries=False, preload_content=False) as response:
                return Reply(response.status, response.read(_MAX_REPLY_BYTES, decode_content=False))
    except exceptions.NewConnectionError as error:  # which urllib3 counts as a timeout
        raise ConnectionError(str(error.__cause__ or error)) from error
    except exceptions.TimeoutError as error:
        raise TimeoutError(str(error)) from error
    except exceptions.HTTPError as error:
        raise ConnectionError(str(error)) from error
