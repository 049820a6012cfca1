"""Checksums of weights that a server has read back, and their comparison with a tensor."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Literal

import msgspec
import numpy as np
import torch

from crosscard.sync.flat import flat
from crosscard.sync.format.checksum import block_keys, block_sums
from crosscard.sync.format.image import BLOCK
from crosscard.sync.format.manifest import parse_dtype

_PIECE_BYTES = 4 << 20


class Digest(msgspec.Struct, frozen=True, array_like=True):
    """Two checksums of the same values."""

    ordered: int
    unordered: int
    """Equal for any order of the values, so that a server's own repacking is not taken for a difference."""


class Reading(msgspec.Struct, frozen=True, array_like=True):
    """What a worker holds of the tensor `name`: the region with this shape, strides and offset, cast to `dtype`."""

    name: str
    dtype: str = ""
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    offset: int = 0
    digest: Digest | None = None
    """None where the server keeps the values in a form of its own, as when it quantises them."""
    of_shape: tuple[int, ...] | None = None
    """The whole tensor's shape, where that is the worker's own and not from a manifest."""
    may_be_recoded: bool = False
    """In a quantised layer, whose kernel may repack bits or change scales. Other values then prove nothing."""
    gap: Literal["unused", "unfed", "left"] | None = None
    """Not a reading: `name` is in this field of the `Fit`."""


def outcome(tensor: torch.Tensor, readings: Sequence[Reading]) -> str:
    """Whether the workers' `readings` of `tensor` are equal, different, absent or unreadable."""
    whole = tensor.contiguous()

    @cache  # workers may hold copies of one region
    def expected(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Digest:
        return digest(whole.as_strided(shape, strides, whole.storage_offset() + offset), parse_dtype(dtype))

    if any(each.of_shape not in (None, tensor.shape) for each in readings):
        return "different"
    found = "equal" if readings else "absent"
    for each in readings:
        own = each.digest and expected(each.dtype, each.shape, each.strides, each.offset)
        if own and each.digest and own.unordered != each.digest.unordered and not each.may_be_recoded:
            return "different"
        if own is None or own != each.digest:
            found = "unreadable"
    return found


def digest(values: torch.Tensor, dtype: torch.dtype) -> Digest:
    """Of `values` as `dtype`. It depends on their shape, and not on their strides or device."""
    sums, unordered = [], 0
    for piece in _pieces(values, _PIECE_BYTES // dtype.itemsize):
        size = piece.numel() * dtype.itemsize
        data = torch.zeros(size + -size % BLOCK, dtype=torch.uint8, device=piece.device)
        data[:size].view(dtype).view(piece.shape).copy_(piece)
        sums.append(block_sums(flat(data)))
        words = data.view(torch.int8 if dtype.itemsize == 1 else torch.int16).long()
        unordered += int((words * (words * words + 1)).sum())
    blocks = np.concatenate(sums)
    return Digest(int((blocks * block_keys(len(blocks))).sum()) >> 1, unordered % 2**63)


def _pieces(values: torch.Tensor, most: int) -> Iterator[torch.Tensor]:
    if values.numel() <= most:
        yield values
        return
    rows: Sequence[torch.Tensor] = values.split(max(1, most // values[0].numel())) if len(values) > 1 else (values[0],)
    for part in rows:
        yield from _pieces(part, most)
