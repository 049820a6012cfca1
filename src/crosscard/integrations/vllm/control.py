"""What a trainer and a server's workers say to each other through vLLM. No message to a worker names an address."""

import os
import stat
from pathlib import Path
from typing import Annotated

import msgspec

from crosscard.errors import UsageError

CONTROL_VERSION = 1
MAX_TIMEOUT = 86_400.0


class Connect(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Asks the workers to connect to the address that their operator allowed."""

    replica: Annotated[str, msgspec.Meta(max_length=64)] = "0"
    timeout: Annotated[float, msgspec.Meta(gt=0, le=MAX_TIMEOUT)] = 60.0


class Status(msgspec.Struct, frozen=True):
    """One worker's answer to any call."""

    control_version: int
    vllm_version: str
    address: str
    address_is_default: bool
    scheduler_sleeps: bool
    """Whether `/sleep?level=0` pauses this server."""
    asleep: tuple[str, ...]
    torn: bool
    fallback: str | None
    error: tuple[str, str] | None = None
    """The class and message of what the call raised."""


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
