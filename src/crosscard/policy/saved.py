"""The files that a server started from."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any


def folder_of(source: str, revision: str | None, name: str) -> Path | None:
    """The folder in which a model, given by its path or name, has this file. It asks no hub."""
    with suppress(OSError, ValueError):
        if Path(source).is_dir():
            return Path(source).absolute() if Path(source, name).is_file() else None
        from huggingface_hub import try_to_load_from_cache

        if isinstance(found := try_to_load_from_cache(source, name, revision=revision), str):
            return Path(found).parent
    return None


def read(source: str, revision: str | None, name: str) -> dict[str, Any] | None:
    """What one of its JSON files holds, if that can still be read."""
    with suppress(OSError, ValueError):
        if (folder := folder_of(source, revision, name)) and isinstance(
            values := json.loads((folder / name).read_bytes()), dict
        ):
            return values
    return None
