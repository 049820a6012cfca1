"""A whole model's files, read a tensor at a time."""

import itertools
import os
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from crosscard.checkpoint.locate import folder_of, saved_json, tensor_files
from crosscard.errors import UsageError
from crosscard.policy.config_form import restored
from crosscard.sync.format.manifest import TensorSpec, parse_manifest, some
from crosscard.trainer.names import Names

_MAPPED_BYTES = 128 << 20
"""A file is mapped afresh after this much, so that its pages leave this process."""
_PICKLES = (".bin", ".pt", ".pth")


class Checkpoint(Mapping[str, torch.Tensor]):
    """The tensors under `path` that are `wanted`, by the names that a sync gives them.

    Making one checks that every file is there, and whole.
    """

    def __init__(self, path: Path, wanted: Callable[[str], bool] = lambda name: True) -> None:
        self.folder = folder_of(path)
        self._homes: dict[str, tuple[Path, str]] = {}
        self._stamps: dict[Path, tuple[int, ...]] = {}
        rows, name_of = [], Names().name_of
        for file, listed in tensor_files(path).items():
            tensors = self._read(file)
            if lacking := sorted(listed.difference(tensors)):
                raise UsageError(f"{file} lacks {some(lacking)}, which its index lists. Copy the checkpoint again.")
            for saved, tensor in tensors.items():
                if (name := name_of(saved)) and wanted(name) and wanted(saved):
                    if (first := self._homes.setdefault(name, (file, saved))) != (file, saved):
                        raise UsageError(f"{name!r} is in both {first[0]} and {file}. Remove what is stale.")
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
        for file, specs in itertools.groupby(self.manifest, lambda spec: self._homes[spec.name][0]):
            batches: list[list[str]] = [[]]
            mapped, mappable = 0, _mappable(file)
            for spec in specs:
                if mappable and mapped >= _MAPPED_BYTES:
                    batches.append([])
                    mapped = 0
                batches[-1].append(spec.name)
                mapped += spec.nbytes
            for names in batches:
                yield from zip(names, self._read(file, [self._homes[name][1] for name in names]).values(), strict=True)

    def __getitem__(self, name: str) -> torch.Tensor:
        file, saved = self._homes[name]
        return self._read(file, [saved])[saved]

    def __contains__(self, name: object) -> bool:
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)

    def _read(self, file: Path, names: Sequence[str] | None = None) -> dict[str, torch.Tensor]:
        if file in self._stamps and self._stamps[file] != _stamp(file):
            raise UsageError(f"{file} changed while it was read. Wait until it is saved, and try again.")
        self._stamps[file] = _stamp(file)
        return read_tensors(file, names)


def read_tensors(file: Path, names: Sequence[str] | None = None) -> dict[str, torch.Tensor]:
    """A file's tensors, mapped and not yet read. Either reader refuses a file that is cut short."""
    if not file.is_file():
        raise UsageError(f"{file} is missing. Finish saving or copying the checkpoint, and try again.")
    try:
        if file.suffix not in _PICKLES:
            with safe_open(file, "pt") as opened:  # type: ignore[no-untyped-call,unused-ignore]
                return {name: opened.get_tensor(name) for name in names or opened.offset_keys()}
        held = torch.load(file, "cpu", weights_only=True, mmap=_mappable(file))
    except Exception as error:  # a damaged pickle can raise anything
        # torch's own words here are advice on how to run the file's code.
        cause = "it is no pickle of tensors alone" if isinstance(error, pickle.UnpicklingError) else f"{error!s:.200}"
        raise UsageError(
            f"{file} ({file.stat().st_size:,} bytes) is truncated, unreadable or no file of weights: {cause}. "
            "Finish saving or copying it; in a git clone, run `git lfs pull`."
        ) from None
    pairs = held.items() if isinstance(held, dict) else [(type(held).__name__, None)]
    if others := [str(name) for name, each in pairs if not (isinstance(name, str) and torch.is_tensor(each))]:
        raise UsageError(f"{file} holds {some(others)}, which is no named tensor. Save the model's state_dict alone.")
    return {name: held[name].detach().contiguous() for name in names or held}


def _mappable(file: Path) -> bool:
    """torch's format from before 1.6 can only be read whole."""
    return file.suffix not in _PICKLES or zipfile.is_zipfile(file)


def _stamp(file: Path) -> tuple[int, ...]:
    found = os.stat(file) if file.exists() else None
    return (found.st_ino, found.st_size, found.st_mtime_ns) if found else ()
