"""Weights that stay put, in a Module or a mapping: their manifest, and whether any has moved."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch

from crosscard.errors import UsageError
from crosscard.sync.flat import UNWRAPPED
from crosscard.sync.format.manifest import TensorSpec, check_count, parse_manifest, some
from crosscard.sync.modules import state_of

Held = torch.nn.Module | Mapping[str, torch.Tensor]
_READERS: tuple[Callable[[torch.Tensor], Any], ...] = (
    torch.Tensor.data_ptr,
    torch.Tensor.stride,
    attrgetter("dtype"),
    attrgetter("shape"),
)


def is_sharded(tensor: object) -> bool:
    if type(tensor) in UNWRAPPED:
        return False
    # The module is slow to import, and whoever holds a DTensor has already done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def whole(tensor: Any) -> torch.Tensor:
    """`tensor`, gathered from every rank if it is sharded."""
    gathered: torch.Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor
    return gathered.wait() if hasattr(gathered, "wait") else gathered


def memory_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that start at the same place."""
    return id(tensor) if is_sharded(tensor) else tensor.data_ptr() or id(tensor)


def tensors_of(weights: Held) -> Mapping[str, torch.Tensor]:
    return state_of(weights) if isinstance(weights, torch.nn.Module) else weights


def manifest_of(weights: Held) -> list[TensorSpec]:
    """The manifest of a Module or mapping, with tied tensors marked."""
    tensors = tensors_of(weights)
    check_count(len(tensors))
    first_names: dict[object, str] = {}
    rows = []
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
        by_memory = tensor.numel() and not (is_sharded(tensor) or tensor.is_conj() or tensor.is_neg())
        # Offloaded tensors all have the same address, so their storages tell them apart.
        space = tensor.untyped_storage() if by_memory and _is_offloaded(tensor) else tensor.device
        first = first_names.setdefault((space, _locate(tensor)) if by_memory else id(tensor), name)
        rows.append((name, tensor.dtype, tensor.shape, None if first == name else first))
    return parse_manifest(rows)


def device_of(tensors: Iterable[torch.Tensor]) -> torch.device:
    """The first card that holds one of `tensors`, or else the CPU."""
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


def _locate(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple(read(tensor) for read in _READERS)


def places(tensors: Collection[torch.Tensor]) -> list[list[Any]]:
    """`_locate` for many tensors. This runs before every sync, so the loops stay in C."""
    return [list(map(read, tensors)) for read in _READERS]


def check_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise UsageError(f"{name!r} is a {type(tensor).__name__}, not a tensor. Convert it or leave it out.")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        raise UsageError(f"{name!r} is a sparse, quantised, nested or meta tensor. Give its values as a dense tensor.")


def check_loaded(name: str, tensor: torch.Tensor) -> None:
    if _is_offloaded(tensor):
        raise _offloaded([name])


def _is_offloaded(tensor: Any) -> bool:
    """Whether its storage was shrunk from under it, as by `untyped_storage().resize_(0)`."""
    if is_sharded(tensor):
        tensor = tensor._local_tensor
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return bool(span and tensor.untyped_storage().nbytes() < (tensor.storage_offset() + span) * tensor.itemsize)


def _offloaded(names: Sequence[str]) -> UsageError:
    return UsageError(
        f"The storage of {some(names)} has been freed or shrunk, as offloading does. "
        "Load the weights back before the sync."
    )


class Survey:
    """The manifest of weights that stay put. It is the same object from sync to sync until a tensor moves."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.manifest = manifest_of(tensors)
        self.device = device_of(tensors.values())
        self.sharded = any(map(is_sharded, tensors.values()))
        self._names = list(tensors)
        self._offloaded = [name for name, tensor in tensors.items() if _is_offloaded(tensor)]
        self._places = None if self.sharded else places(tensors.values())

    def check_loaded(self) -> None:
        if self._offloaded:
            raise _offloaded(self._offloaded)

    @classmethod
    def of(cls, tensors: Mapping[str, torch.Tensor], last: "Survey | None") -> "Survey":
        if isinstance(tensors, Owned):
            return tensors.survey
        # A new value that is no plain tensor fails the comparison, and gets its error from the new survey.
        with contextlib.suppress(TypeError, RuntimeError):
            same_names = last is not None and not last._offloaded and last._names == list(tensors)
            if last and same_names and last._places == places(tensors.values()):
                return last
        return cls(tensors)


class Owned(dict[str, torch.Tensor]):
    """Tensors that crosscard made, and never moves or replaces. So one survey lasts."""

    @cached_property
    def survey(self) -> Survey:
        return Survey(self)
