"""Finds a checkpoint's files, from a folder, a file or a model's name."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from crosscard.errors import UsageError

T = TypeVar("T")

ADAPTER_CONFIG = "adapter_config.json"
_INDEX = "model.safetensors.index.json"
_WANTED = ["model*.safetensors", "adapter_model.safetensors", _INDEX, "config.json", ADAPTER_CONFIG]
_WANTED += ["generation_config.json", "*token*.json", "*.model", "vocab.*", "merges.txt", "*chat_template*"]
_MAX_JSON_BYTES = 64 << 20


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def locate(source: str) -> Path:
    """The folder or file that `source` names. A model's name is downloaded, unless it is cached."""
    path = Path(source).expanduser()
    with _reading(path):
        if source and path.exists():
            return path.parent if path.name in (ADAPTER_CONFIG, "adapter_model.safetensors", _INDEX) else path
        # A mistyped path is not a name to ask a hub for.
        if not source or source.startswith((".", "/", "~")) or source.count("/") > 1 or Path(path.parts[0]).exists():
            raise UsageError(f"There is no {source!r}. Give a checkpoint's folder, or a Hugging Face model's name.")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, allow_patterns=_WANTED))
    except Exception as error:  # its HTTP library's own errors pass through
        raise UsageError(
            f"{source!r} is not a folder, and could not be fetched as a model's name ({error!s:.200}). Check it."
        ) from error


def is_adapter(path: Path) -> bool:
    return (path / ADAPTER_CONFIG).is_file()


def tensor_files(path: Path) -> dict[Path, set[str]]:
    """Each safetensors file of a whole model, with the names that an index says it has."""
    if not path.is_dir():
        return {path: set()}
    files: dict[Path, set[str]] = {}
    if (path / _INDEX).exists():
        for name, file in read_json(path / _INDEX, _Index).weight_map.items():
            if Path(file).name != file:
                raise UsageError(f"{path / _INDEX} names {file!r:.200}, outside its folder. Save the checkpoint again.")
            files.setdefault(path / file, set()).add(name)
        return dict(sorted(files.items()))
    # Some folders hold the model twice, in two formats. A name that starts with a dot is macOS's, or a download's.
    if found := sorted(path.glob("model*.safetensors")) or sorted(path.glob("[!.]*.safetensors")):
        return {file: set() for file in found}
    if inner := sorted({each.parent.name for each in path.glob("*/*.safetensors")}):
        raise UsageError(f"{path} holds no safetensors file. Name a folder in it: {', '.join(inner[:8])}.")
    raise UsageError(f"{path} holds no safetensors file. Save the model with save_pretrained, which writes them.")


def read_json(path: Path, kind: type[T]) -> T:
    with _reading(path), path.open("rb") as file:
        content = file.read(_MAX_JSON_BYTES)
    try:
        return msgspec.convert(json.loads(content), kind)
    except (ValueError, msgspec.ValidationError) as error:
        raise UsageError(f"{path} is damaged ({error!s:.200}). Save or copy the checkpoint again.") from None


def saved_json(folder: Path, name: str) -> dict[str, Any] | None:
    """A file that a checkpoint need not have."""
    return read_json(folder / name, dict[str, Any]) if (folder / name).exists() else None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot read {path!s:.300}: {error.strerror}. Check the path and its permissions.") from None
