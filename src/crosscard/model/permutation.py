"""Learns how a server has reordered a parameter after loading it: transposed, or cut into tiles for a kernel."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from crosscard.model.trace import Copy, View
from crosscard.sync.codec.tensor_bytes import INTEGERS
from crosscard.sync.format.region import Dim

_PROBES = 32
_STEPS = 64
"""Of the search. Equal values, as in padding, could otherwise keep it going for long."""


class Permutation(NamedTuple):
    """A reshape and a permute. Its dims go from the innermost out, with strides as created and in memory."""

    dims: tuple[Dim, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(dim.size for dim in self.dims)

    def locate(self, position: Any) -> Any:
        """Where the element at `position`, or each of an array of them, has gone."""
        return sum((position // step % size * stride for size, step, stride in self.dims), 0 * position)

    def follow(self, copy: Copy) -> Copy | None:
        """The same copy, into the reordered parameter. None if it ends within a tile, where strides cannot say so."""
        reach = {dim: copy.destination.offset // dim.flat_stride % dim.size for dim in self.dims}
        parts: list[tuple[int, int, int]] = []
        for count, step, source_step in zip(*copy.destination[:2], copy.source.strides, strict=True):
            while count > 1:
                dim = next((dim for dim in reversed(self.dims) if dim.flat_stride <= step), None)
                if dim is None or step % dim.flat_stride:
                    return None
                skip = step // dim.flat_stride
                taken = min(count, -(-dim.size // skip))
                reach[dim] += (taken - 1) * skip
                if taken == 1 or count % taken or reach[dim] >= dim.size:
                    return None
                parts.append((taken, source_step, skip * dim.memory_stride))
                count, step, source_step = count // taken, step * taken, source_step * taken
        parts.sort(key=lambda part: -part[1])
        shape, source_strides, strides = zip(*parts or [(1, 1, 1)], strict=True)
        destination = View(shape, strides, self.locate(copy.destination.offset))
        return copy._replace(source=View(shape, source_strides, copy.source.offset), destination=destination)


def can_reorder(created: torch.Tensor, held: torch.Tensor) -> bool:
    """Whether `held` could be the elements of `created` in another order, with no gaps between them."""
    ordered = held.data.permute(sorted(range(held.ndim), key=held.stride().__getitem__, reverse=True))
    alike = (created.numel(), created.dtype) == (held.numel(), held.dtype) and held.element_size() in INTEGERS
    return alike and created.is_contiguous() and ordered.is_contiguous()


def guesses(created: torch.Tensor, held: torch.Tensor) -> Iterator[Permutation]:
    """Permutations that fit a sample of the values, which must be random. The caller tries each on all of them."""
    total = created.numel()
    before, after = (
        each.data.as_strided((total,), (1,)).view(INTEGERS[each.element_size()]) for each in (created, held)
    )
    small = np.arange(1, math.isqrt(total) + 1)
    small = small[total % small == 0]
    divisors = np.union1d(small, total // small)[::-1]
    random = np.random.default_rng(0)

    def read(values: torch.Tensor, positions: Any) -> torch.Tensor:
        return values[torch.from_numpy(positions % total).to(values.device)]

    def search(known: Permutation) -> Iterator[Permutation]:
        yield known
        step = known.size
        sizes = divisors[(total // step % divisors == 0) & (divisors > 1)]
        pairs = np.nonzero(total // sizes[:, None] % divisors == 0)
        size, stride = sizes[pairs[0], None], divisors[pairs[1], None]
        inner, index = random.integers(step, size=_PROBES), 1 + random.integers(total, size=_PROBES) % (size - 1)
        fits = read(before, inner + index * step) == read(after, known.locate(inner) + index * stride)
        for (number,) in fits.all(1).nonzero().tolist():  # the longest first
            yield from search(Permutation((*known.dims, Dim(int(size[number, 0]), step, int(stride[number, 0])))))

    return (each for each in islice(search(Permutation()), _STEPS) if each.size == total)
