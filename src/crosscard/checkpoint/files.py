"""A whole model's safetensors files, read a tensor at a time."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from crosscard.checkpoint.locate import saved_json, tensor_files
from crosscard.errors import UsageError
from crosscard.policy.config_form import restored
from crosscard.sync.format.manifest import TensorSpec, parse_manifest, some

_MAPPED_BYTES = 128 << 20
"""A file is mapped afresh after this much, so that its pages leave this process."""


class Checkpoint(Mapping[str, torch.Tensor]):
    """The tensors under `path` that are `wanted`. Making one checks that every file is there, and whole."""

    def __init__(self, path: Path, wanted: Callable[[str], bool] = lambda name: True) -> None:
        self.folder = path if path.is_dir() else path.parent
        self._homes: dict[str, Path] = {}
        self._stamps: dict[Path, tuple[int, ...]] = {}
        rows = []
        for file, listed in tensor_files(path).items():
            with self._open(file) as opened:
                names = opened.offset_keys()
                if lacking := sorted(listed.difference(names)):
                    raise UsageError(f"{file} lacks {some(lacking)}, which its index lists. Copy the checkpoint again.")
                for name in filter(wanted, names):
                    if (first := self._homes.setdefault(name, file)) != file:
                        raise UsageError(f"{name!r} is in both {first} and {file}. Remove the file that is stale.")
                    tensor = opened.get_tensor(name)  # which maps it, and reads nothing
                    rows.append((name, tensor.dtype, tensor.shape))
        self.manifest: list[TensorSpec] = parse_manifest(rows)
        self.nbytes = sum(spec.nbytes for spec in self.manifest)

    def config(self) -> Any:
        """The model's config, with transformers' defaults filled in. None if there is none that it knows."""
        from transformers import CONFIG_MAPPING

        values = saved_json(self.folder, "config.json") or {}
        if not isinstance(kind := values.get("model_type"), str) or kind not in CONFIG_MAPPING:
            return None
        try:
            return CONFIG_MAPPING[kind].from_dict(restored(values))
        except Exception as error:  # each model's class has checks of its own
            raise UsageError(
                f"transformers cannot read {self.folder / 'config.json'} ({error!s:.200}). Correct it."
            ) from error

    def stream(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Every tensor, in the manifest's order."""
        specs = iter(self.manifest)
        spec = next(specs, None)
        while spec:
            file, mapped = self._homes[spec.name], 0
            with self._open(file) as opened:
                while spec and self._homes[spec.name] == file and mapped < _MAPPED_BYTES:
                    yield spec.name, opened.get_tensor(spec.name)
                    mapped += spec.nbytes
                    spec = next(specs, None)

    def __getitem__(self, name: str) -> torch.Tensor:
        with self._open(self._homes[name]) as opened:
            tensor: torch.Tensor = opened.get_tensor(name)
            return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)

    @contextmanager
    def _open(self, file: Path) -> Iterator[Any]:
        with opened_whole(file) as opened:
            found = os.stat(file)
            stamp = (found.st_ino, found.st_size, found.st_mtime_ns)
            if self._stamps.setdefault(file, stamp) != stamp:
                raise UsageError(f"{file} changed while it was read. Wait until it is saved, and try again.")
            yield opened


def opened_whole(file: Path) -> Any:
    """safetensors' reader, which refuses a file whose length is not what its header says."""
    if not file.is_file():
        raise UsageError(f"{file} is missing. Finish saving or copying the checkpoint, and try again.")
    try:
        return safe_open(file, "pt")  # type: ignore[no-untyped-call,unused-ignore]
    except (SafetensorError, OSError) as error:
        raise UsageError(
            f"{file} ({file.stat().st_size:,} bytes) is truncated, unreadable or no safetensors file: {error}. "
            "Finish saving or copying it; in a git clone, run `git lfs pull`."
        ) from None
