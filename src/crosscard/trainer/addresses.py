"""Where a trainer finds its servers."""

import os
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from crosscard.errors import UsageError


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
