"""Every tensor that a server's model holds, in its parameters or anywhere near them."""

from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

KV_CACHE = "kv_cache"
"""The attribute in which a layer holds its part of the KV cache, which is large and may be asleep."""

_DEPTH = 4
_CHUNK_LONGS = 1 << 21


class Holding(NamedTuple):
    path: str
    tensor: torch.Tensor
    module: torch.nn.Module


def holdings(model: torch.nn.Module) -> Iterator[Holding]:
    """All but the KV cache, under whatever name a layer has a view of that."""
    caches = (vars(module).get(KV_CACHE) for module in model.modules())
    cached = {storage_of(tensor) for cache in caches for _, tensor in tensors_in(cache)}
    seen: set[int] = set()
    for prefix, module in model.named_modules():
        for path, tensor in tensors_in(vars(module), prefix, _DEPTH, seen):
            if storage_of(tensor) not in cached:
                yield Holding(path, tensor, module)


def tensors_in(
    value: object, path: str = "", depth: int = _DEPTH, seen: set[int] | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors within `depth` steps of `value`. Kernels keep packed weights in helper objects and closures."""
    seen = set() if seen is None else seen
    if isinstance(value, torch.Tensor):
        if not value.is_meta and value.layout == torch.strided:
            yield path, value
    elif depth and id(value) not in seen:
        seen.add(id(value))
        for key, child in list(members(value).items()):
            yield from tensors_in(child, f"{path}.{key}", depth - 1, seen)


def members(value: object) -> dict[Any, Any]:
    if isinstance(value, torch.nn.Module | torch.Tensor | type | ModuleType) or manages_adapters(value):
        return {}
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if not isinstance(value, FunctionType):
        return getattr(value, "__dict__", {})
    closed = {}
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
        try:
            closed[name] = cell.cell_contents
        except ValueError:  # never assigned
            continue
    return closed


def manages_adapters(value: object) -> bool:
    """A model refers to the server's manager of adapters, whose tensors are no copies of the weights."""
    return hasattr(type(value), "add_adapter")


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def fingerprint(tensor: torch.Tensor) -> int:
    """A number that all but surely changes when the tensor gets new values."""
    data = bits(tensor.data)
    whole = len(data) // 8 * 8
    longs = (data[:whole].clone() if data.storage_offset() % 8 else data[:whole]).view(torch.int64)
    parts = [part for chunk in longs.split(_CHUNK_LONGS) for part in (chunk.sum().view(1), chunk[:8])]
    return hash(tuple(torch.cat([*parts, data[whole:].long()]).tolist()))
