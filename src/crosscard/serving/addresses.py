"""Where a trainer finds its servers, and where their workers find the trainer."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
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


def default_address(name: str) -> str:
    """A socket in a folder that only this user can enter. Not under TMPDIR, in which two shells may differ."""
    folder = Path(f"/tmp/crosscard-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise UsageError(
            f"{folder} is not a private folder of this user ({stat.filemode(found.st_mode)}, owner {found.st_uid}). "
            "Remove it, or set CROSSCARD_ADDRESS for both the trainer and the server."
        )
    return str(folder / Path(name).name)
