"""Copies of the weights that a model keeps for its kernels, and that neither a route nor a load renews."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import combinations_with_replacement
from operator import is_
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from crosscard.errors import MismatchError
from crosscard.model.holdings import (
    KV_CACHE,
    bits,
    fingerprint,
    holdings,
    manages_adapters,
    members,
    storage_of,
    tensors_in,
)
from crosscard.sync.format.manifest import some

_DEPTH = 3
_FUSED = 4
"""The most parameters that one copy is taken to join."""
_SAMPLE = 4096
_CHUNK = 1 << 22
_TORCHS_OWN = vars(torch.nn.Module()).keys() - {"_buffers"}
_known: WeakKeyDictionary[torch.nn.Module, "Copies"] = WeakKeyDictionary()


class _Table(NamedTuple):
    """A dict or list in which a module could keep a copy, with what it held before any forward pass."""

    module: torch.nn.Module
    path: str
    live: Any
    loaded: dict[Any, Any]

    def added(self) -> dict[Any, Any]:
        now = members(self.live).items()
        return {key: value for key, value in now if key != KV_CACHE and self.loaded.get(key, self) is not value}


class Copies:
    """Finds the copies that forward passes have made, by comparing the model with how it was once loaded.

    A module that is put back as it was makes them again, from the new weights.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self.note()

    @classmethod
    def of(cls, model: torch.nn.Module) -> "Copies":
        """The model's one instance. Ask for it before the first forward pass."""
        if model not in _known:
            _known[model] = cls(model)
        return _known[model]

    def note(self) -> None:
        """Take the model as it is now for freshly loaded."""
        seen: set[int] = set()
        self._tables = [
            _Table(module, path, table, dict(members(table)))
            for prefix, module in self._model.named_modules()
            if next(module.parameters(), None) is not None
            for path, table in _tables_in(vars(module), prefix, _DEPTH, seen)
        ]
        self._by_id = {id(table.live): table for table in self._tables}
        self._watch()

    def note_layers(self, layers: Iterable[torch.nn.Module]) -> None:
        """`note`, where only these modules were loaded. It is quick, unless the load has given them new helpers."""
        seen: set[int] = set()
        weighted = (layer for layer in layers if next(layer.parameters(), None) is not None)
        for live in [live for layer in weighted for _, live in _tables_in(vars(layer), "", _DEPTH, seen)]:
            if (table := self._by_id.get(id(live))) is None:
                self.note()
                return
            table.loaded.clear()
            table.loaded.update(members(live))

    def made(self) -> list[str]:
        """The path of each copy."""
        return [path for path, _ in self._found()]

    def forget(self) -> list[str]:
        """Put back each module that has made a copy, with the flags that say so. Returns the copies' paths."""
        found = self._found()
        modules = {module for _, module in found}
        for table in self._tables if found else ():
            if table.module in modules:
                _put_back(table)
        if found:
            self._watch()
        return [path for path, _ in found]

    def _watch(self) -> None:
        """Note the tables' sizes and empty places, so that the look before each sync stays in C."""
        self._lives = [table.live for table in self._tables]
        self._sizes = list(map(len, self._lives))
        vacant = [
            (table.live, key, value)
            for table in self._tables
            if type(table.live) is not list
            for key, value in table.live.items()
            if _is_vacant(value) or _is_vacant(table.loaded.get(key))
        ]
        self._places = tuple(zip(*vacant, strict=True)) or ((), (), ())
        self._lists = [(live, list(live)) for live in self._lives if type(live) is list and any(map(_is_vacant, live))]

    def _found(self) -> list[tuple[str, torch.nn.Module]]:
        tables, keys, values = self._places
        if (
            list(map(len, self._lives)) == self._sizes
            and all(map(is_, map(dict.get, tables, keys), values))
            and all(all(map(is_, *pair)) for pair in self._lists)
        ):
            return []
        weights = {storage_of(each) for each in self._model.parameters()}
        found = [
            (path.lstrip("."), table.module)
            for table in self._tables
            for key, value in table.added().items()
            if _is_vacant(table.loaded.get(key))
            for path, tensor in tensors_in(value, f"{table.path}.{key}")
            # Servers run the model in inference mode. What was put there from outside would not be made again.
            if tensor.is_inference()
            and storage_of(tensor) not in weights
            and _has_size_of_weights(tensor, table.module)
        ]
        if not found:
            self._watch()
        return found


class Lookalikes:
    """Tensors that were there after the load and look like a parameter. Each must follow it through another load."""

    def __init__(self, model: torch.nn.Module, server: str) -> None:
        self._model, self._server = model, server
        self.refusal: str | None = None
        weights = {storage_of(each) for each in model.parameters()}
        self._originals = {
            path: alike
            for path, tensor, module in holdings(model)
            if tensor.is_floating_point() and tensor.numel() > 1 and storage_of(tensor) not in weights
            if (alike := [each for name, each in module.named_parameters() if _resembles(tensor, each, name)])
        }

    @contextmanager
    def following(self) -> Iterator[None]:
        """Around a load. Refuses a model with a copy that stayed as it was while its original changed."""
        before = self._fingerprints()
        yield
        after = self._fingerprints()
        tried = [path for path, (_, originals) in after.items() if not originals & before[path][1]]
        if stale := [path.lstrip(".") for path in tried if after[path][0] == before[path][0]]:
            self.refusal = (
                f"The server computes with {some(stale)}, a copy of its weights that even {self._server}'s own reload "
                "leaves as it was. Turn off the kernel that keeps it, and restart the server."
            )
            raise MismatchError(self.refusal, finding="sync-policy-mismatch")
        self._originals = {path: self._originals[path] for path in after.keys() - tried}

    def _fingerprints(self) -> dict[str, tuple[int, set[int]]]:
        return {
            path: (fingerprint(tensor), set(map(fingerprint, self._originals[path])))
            for path, tensor, _ in (holdings(self._model) if self._originals else ())
            if path in self._originals
        }


def _tables_in(value: object, path: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    # Any other mapping is a cache whose own records must stay in step.
    if manages_adapters(value) or (isinstance(value, Mapping) and not isinstance(value, dict)):
        return
    table = value if type(value) is list or isinstance(value, dict) else getattr(value, "__dict__", None)
    if not isinstance(table, dict | list) or id(table) in seen:
        return
    seen.add(id(table))
    yield path, table
    for key, child in list(members(table).items()) if depth > 1 else ():
        # Configs hold no tensors, and have many empty places to watch.
        skipped = key in _TORCHS_OWN or key == KV_CACHE or type(child).__name__.endswith("Config")
        if not (skipped or callable(child) or isinstance(child, torch.Tensor) or type(child).__name__ == "module"):
            yield from _tables_in(child, path if key == "_buffers" else f"{path}.{key}", depth - 1, seen)


def _is_vacant(value: object) -> bool:
    return value is None or (isinstance(value, torch.Tensor) and not value.numel())


def _put_back(table: _Table) -> None:
    if type(table.live) is list:
        table.live[:] = table.loaded.values()
        return
    for key, value in table.added().items():
        is_flag = isinstance(value, int | str | torch.dtype | torch.device)
        tensors = [tensor for _, tensor in tensors_in(value)] if _is_vacant(table.loaded.get(key)) else []
        if is_flag or any(tensor.is_inference() for tensor in tensors):
            if key in table.loaded:
                table.live[key] = table.loaded[key]
            else:
                del table.live[key]


def _has_size_of_weights(tensor: torch.Tensor, module: torch.nn.Module) -> bool:
    """Whether `tensor` could be one parameter in any shape, or the rows of a few, perhaps transposed."""
    if not tensor.numel() or not (tensor.is_floating_point() or tensor.element_size() == 1):  # positions, say
        return False
    rows = (tensor.shape[1:], tensor.shape[:-1])
    sizes = {each.numel() for each in module.parameters() if each.shape[1:] in rows or each.numel() == tensor.numel()}
    joined = (combinations_with_replacement(sizes, count) for count in range(1, _FUSED + 1))
    return any(sum(parts) == tensor.numel() for choices in joined for parts in choices)


def _resembles(tensor: torch.Tensor, parameter: torch.Tensor, name: str) -> bool:
    """Whether `tensor` starts with `parameter`, cast, shifted, scaled or transposed, or has its values reordered."""
    if not parameter.is_floating_point() or parameter.numel() < 2 or tensor.numel() < parameter.numel():
        return False
    views = [parameter.data] if tensor.shape[1:] == parameter.shape[1:] or tensor.numel() == parameter.numel() else []
    views += [parameter.data.mT] if parameter.ndim > 1 and tensor.shape == parameter.mT.shape else []
    for view in views:
        original = _start(view)
        copy = _start(tensor.data)[: len(original)]
        if original.std() == 0:  # as the norms of an untrained model are
            if copy.std() == 0 and tensor.shape == parameter.shape and name.count(".") < 2:
                return True
        elif torch.corrcoef(torch.stack([copy, original[: len(copy)]]))[0, 1].abs() > 0.99 and len(copy) > 4:
            return True
    if tensor.numel() != parameter.numel() or _start(parameter.data).std() == 0:
        return False
    return _byte_counts(tensor.data, parameter.dtype) == _byte_counts(parameter.data, parameter.dtype)


def _byte_counts(tensor: torch.Tensor, dtype: torch.dtype) -> list[int]:
    """How often each byte occurs in the values as `dtype`, which no packing for a kernel changes."""
    counts = [bits(chunk.cpu().to(dtype)).bincount(minlength=256) for chunk in tensor.flatten().split(_CHUNK)]
    return torch.stack(counts).sum(0).tolist()


def _start(tensor: torch.Tensor) -> torch.Tensor:
    rows = -(-_SAMPLE // tensor[0].numel())
    return tensor[:rows].reshape(-1)[:_SAMPLE].cpu().float()
