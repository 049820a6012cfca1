"""Regions: routes reduced to runs and strides, the form that copies and kernels work from."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray


class Dim(NamedTuple):
    """One dimension of a region: its length, and its step on each side."""

    size: int
    flat_stride: int
    memory_stride: int


class Region(NamedTuple):
    """Runs of `run` units at `offset` in a flat sequence, and at `base` in a tensor's memory, repeated along `dims`."""

    offset: int
    base: int
    dims: tuple[Dim, ...]
    run: int

    @classmethod
    def of(cls, offset: int, strides: Sequence[int], tensor: torch.Tensor, width: int) -> "Region":
        """The region that pairs `tensor` with a flat view of these strides, counting `width` units an element."""
        dims = (Dim(n, a * width, b * width) for n, a, b in zip(tensor.shape, strides, tensor.stride(), strict=True))
        return cls._merged(offset * width, int(tensor.storage_offset()) * width, list(dims), width)

    @classmethod
    def _merged(cls, offset: int, base: int, dims: Sequence[Dim], run: int) -> "Region":
        merged = [Dim(run, 1, 1)]
        for dim in sorted((dim for dim in dims if dim.size > 1), key=lambda dim: dim.flat_stride):
            size, flat, memory = merged[-1]
            if dim[1:] == (size * flat, size * memory):
                merged[-1] = Dim(size * dim.size, flat, memory)
            else:
                merged.append(dim)
        return cls(offset, base, tuple(reversed(merged[1:])), merged[0].size)

    @property
    def end(self) -> int:
        return self.offset + self.run + sum((dim.size - 1) * dim.flat_stride for dim in self.dims)

    @property
    def memory_end(self) -> int:
        return self.base + self.run + sum((dim.size - 1) * dim.memory_stride for dim in self.dims)

    @property
    def size(self) -> int:
        return self.run * math.prod(dim.size for dim in self.dims)

    @property
    def unit(self) -> int:
        """The widest integer, in bytes, that moves this region of bytes without splitting one."""
        return math.gcd(8, self.offset, self.base, self.run, *(stride for dim in self.dims for stride in dim[1:]))

    def footprint(self) -> tuple[int, ...]:
        """Equal for regions that cover the same part of the flat sequence, wherever they put it."""
        dims = [Dim(size, flat, flat) for size, flat, _ in self.dims]
        alone = self._merged(self.offset, 0, dims, self.run)
        return (alone.offset, alone.run, *(number for dim in alone.dims for number in dim[:2]))

    def within(self, low: int, high: int) -> Iterator["Region"]:
        """The part of this region in `[low, high)` of the flat sequence, as a few regions."""
        if not self.dims:
            start, end = max(low, self.offset), min(high, self.offset + self.run)
            if start < end:
                yield Region(start, self.base + start - self.offset, (), end - start)
            return
        if self.end <= low or high <= self.offset:
            return
        (size, flat, memory), inner = self.dims[0], self.dims[1:]

        def rows(index: int, *dim: Dim) -> Region:
            return Region(self.offset + index * flat, self.base + index * memory, (*dim, *inner), self.run)

        first = min(size, max(0, -((self.offset - low) // flat)))
        last = max(first, min(size, (high - rows(0).end) // flat + 1))
        if first > 0:
            yield from rows(first - 1).within(low, high)
        if first < last:
            yield rows(first, Dim(last - first, flat, memory))
        if last < size:
            yield from rows(last).within(low, high)

    def views(self, flat: torch.Tensor, origin: int, memory: torch.Tensor, unit: int = 1) -> tuple[torch.Tensor, ...]:
        """The region in `flat`, whose first element is at `origin`, and in `memory`; each element is `unit` units."""
        shape = (*(dim.size for dim in self.dims), self.run // unit)
        start = int(flat.storage_offset()) + (self.offset - origin) // unit
        return (
            flat.as_strided(shape, (*(dim.flat_stride // unit for dim in self.dims), 1), start),
            memory.as_strided(shape, (*(dim.memory_stride // unit for dim in self.dims), 1), self.base // unit),
        )

    def locate(self, positions: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Where flat positions lie in memory, and which of them the region holds."""
        rest = positions - self.offset
        places = np.full_like(rest, self.base)
        inside = rest >= 0
        for size, flat, memory in self.dims:
            index = rest // flat
            rest -= index * flat
            places += index * memory
            inside &= index < size
        return places + rest, inside & (rest < self.run)
