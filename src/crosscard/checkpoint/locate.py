"""Finds a checkpoint's files, from a folder, a file or a model's name."""

import json
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from crosscard.errors import UsageError

T = TypeVar("T")

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_INDEX = ".index.json"
MODEL_WEIGHTS = tuple(name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", _INDEX))
"""In the order in which Transformers looks for them."""
_WANTED = ["model*.safetensors", f"model.safetensors{_INDEX}", ADAPTER_WEIGHTS[0], "config.json", ADAPTER_CONFIG]
_WANTED += ["generation_config.json", "*token*.json", "*.model", "vocab.*", "merges.txt", "*chat_template*"]
_PICKLED = ["pytorch_model*.bin", f"pytorch_model.bin{_INDEX}", ADAPTER_WEIGHTS[1]]
_MAX_JSON_BYTES = 64 << 20


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def locate(source: str) -> Path:
    """The folder or file that `source` names. A model's name is downloaded, unless it is cached."""
    path = Path(source).expanduser()
    with _reading(path):
        if source and path.exists():
            return path
        # A mistyped path is not a name to ask a hub for.
        if not source or source.startswith((".", "/", "~")) or source.count("/") > 1 or Path(path.parts[0]).exists():
            raise UsageError(f"There is no {source!r}. Give a checkpoint's folder, or a Hugging Face model's name.")
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(source, allow_patterns=_WANTED))
        if any(folder.glob("*.safetensors")):  # many models are there in both formats
            return folder
        return Path(snapshot_download(source, allow_patterns=_PICKLED))
    except Exception as error:  # its HTTP library's own errors pass through
        raise UsageError(
            f"{source!r} is not a folder, and could not be fetched as a model's name ({error!s:.200}). Check it."
        ) from error


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def is_adapter(path: Path, has_base: bool = False) -> bool:
    """A folder that also holds a whole model could mean either, unless a base was named for the adapter."""
    if not path.is_dir():
        return path.name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)
    if not (path / ADAPTER_CONFIG).is_file():
        return False
    if not has_base and (whole := _model_weights(path)):
        raise UsageError(
            f"{path} holds both an adapter and a whole model. Name the one that you mean: {path / ADAPTER_CONFIG} "
            f"or {whole[0]}."
        )
    return True


def adapter_weights(path: Path) -> Path:
    """The file that was named, or else the one that PEFT would read."""
    files = [path] if path.name in ADAPTER_WEIGHTS else [folder_of(path) / name for name in ADAPTER_WEIGHTS]
    return next(filter(Path.exists, files), files[0])


def tensor_files(path: Path) -> dict[Path, set[str]]:
    """Each file of a whole model, with the names that an index says it has."""
    if not path.is_dir():
        return _shards(path) if path.name.endswith(_INDEX) else {path: set()}
    if found := _model_weights(path):
        _refuse_older(found[0])
        return tensor_files(found[0])
    # Some folders hold the model twice, in two formats. A name that starts with a dot is macOS's, or a download's.
    if found := sorted(path.glob("model*.safetensors")) or sorted(path.glob("[!.]*.safetensors")):
        return {file: set() for file in found}
    if inner := sorted({each.parent.name for kind in ("*.safetensors", *_PICKLED) for each in path.glob(f"*/{kind}")}):
        raise UsageError(f"{path} holds no weights. Name a folder in it: {', '.join(inner[:8])}.")
    raise UsageError(f"{path} holds no weights. Save the model with save_pretrained, or name its file.")


def _model_weights(folder: Path) -> list[Path]:
    return [folder / name for name in MODEL_WEIGHTS if (folder / name).exists()]


def _shards(index: Path) -> dict[Path, set[str]]:
    files: dict[Path, set[str]] = {}
    for name, file in read_json(index, _Index).weight_map.items():
        if Path(file).name != file:
            raise UsageError(f"{index} names {file!r:.200}, outside its folder. Save the checkpoint again.")
        files.setdefault(index.parent / file, set()).add(name)
    return dict(sorted(files.items()))


def _refuse_older(file: Path) -> None:
    """Saving in shards leaves the single file of an earlier save behind, and Transformers then reads that."""
    index = file.with_name(file.name + _INDEX)
    if index.exists() and index.stat().st_mtime >= file.stat().st_mtime and any(map(Path.exists, _shards(index))):
        raise UsageError(
            f"{file.parent} holds the model twice, and the shards are newer than {file.name}. Remove what is stale, or "
            f"name the one that you mean: {index} or {file}."
        )


@contextmanager
def tidied(folder: Path, without: Collection[str]) -> Iterator[Path]:
    """`folder` as a library is to read it: with no file that it might take for another, and settings in plain UTF-8."""
    with tempfile.TemporaryDirectory(prefix="crosscard-") as view:
        for file in folder.iterdir():
            if file.name in without or file.name.startswith("."):
                continue
            if file.name in ("config.json", "generation_config.json", ADAPTER_CONFIG) or file.name.endswith(_INDEX):
                Path(view, file.name).write_text(json.dumps(read_json(file, dict[str, Any])))
            else:
                Path(view, file.name).symlink_to(file.absolute())
        yield Path(view)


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
