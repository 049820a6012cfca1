"""Compares a checkpoint with what a server's workers read back from their live weights."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache

import torch

from crosscard.serving.readback import Digest, Reading, digest
from crosscard.sync.format.manifest import parse_dtype


@dataclass
class Comparison:
    """Each of a checkpoint's tensors, by what was found."""

    equal: list[str] = field(default_factory=list)
    different: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    """The server has no place for these."""
    unreadable: list[str] = field(default_factory=list)
    """The server holds these in a form of its own: quantised, or in another order."""


def compare(tensors: Iterable[tuple[str, torch.Tensor]], readings: Iterable[Reading]) -> Comparison:
    """Each tensor is cast to the server's dtype, as a load would, and then compared by its bits."""
    held = defaultdict(list)
    for reading in readings:
        held[reading.name].append(reading)
    found = Comparison()
    for name, tensor in tensors:
        getattr(found, _outcome(tensor, held[name]) if tensor.numel() else "equal").append(name)
    return found


def _outcome(tensor: torch.Tensor, readings: Sequence[Reading]) -> str:
    whole = tensor.contiguous()

    @cache  # workers may hold copies of one region
    def expected(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Digest:
        return digest(whole.as_strided(shape, strides, whole.storage_offset() + offset), parse_dtype(dtype))

    outcome = "equal" if readings else "absent"
    for each in readings:
        own = each.digest and expected(each.dtype, each.shape, each.strides, each.offset)
        if own and each.digest and own.unordered != each.digest.unordered:
            return "different"
        if own is None or own != each.digest:
            outcome = "unreadable"
    return outcome
