"""A receiver's routes, checked and pinned to the image's bytes and to their own memory."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from crosscard.errors import MismatchError
from crosscard.sync.format.image import BLOCK, Image, blocks_in
from crosscard.sync.format.region import Region
from crosscard.sync.format.route import Route
from crosscard.sync.messages import Holding


class Placed(NamedTuple):
    """One route, resolved: a region of an entry, and the memory that holds it."""

    entry: int
    region: Region
    """In bytes, of the image and of `memory`."""
    memory: torch.Tensor

    @property
    def address(self) -> int:
        return self.memory.data_ptr() + self.region.base

    @property
    def blocks(self) -> range:
        return range(self.region.offset // BLOCK, blocks_in(self.region.end))


def place(routes: Sequence[Route], image: Image, indices: Mapping[str, int]) -> list[Placed]:
    """The routes in the image's order. Those of tied names that lead to the same memory become one."""
    found: dict[object, Placed] = {}
    for route in routes:
        tensor = route.destination
        if not tensor.numel():
            continue
        index = indices[route.name]
        region = Region.of(route.offset, route.strides, tensor, tensor.element_size())
        entry = image.entries[index]
        if not (route.direct and tensor.dtype == entry.dtype and 0 <= region.offset < region.end <= entry.nbytes):
            raise MismatchError(
                f"The route of {route.name!r} ({tensor.dtype}, offset {route.offset}, strides {route.strides}, shape "
                f"{list(tensor.shape)}) does not fit {entry.dtype} {list(entry.shape)}. Load this tensor instead."
            )
        with torch.inference_mode(False):
            memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        placed = Placed(index, region._replace(offset=region.offset + image.starts[index] * BLOCK), memory)
        found[placed.region, memory.device, memory.data_ptr()] = placed
    if unrouted := {index for index in indices.values() if image.sizes[index]} - {p.entry for p in found.values()}:
        raise MismatchError(f"{image.entries[min(unrouted)].name!r} was accepted, but has no route.")
    return sorted(found.values(), key=lambda placed: placed.region.offset)


def holding_of(regions: Sequence[Placed], dense_reason: str | None) -> Holding:
    spans = sorted((p.address, p.memory.data_ptr() + p.region.memory_end) for p in regions)
    reaches = accumulate((end for _, end in spans), max)
    aliased = any(start < reach for (start, _), reach in zip(spans[1:], reaches, strict=False))
    return Holding([(p.entry, p.region.size, p.region.footprint()) for p in regions], "weights", dense_reason, aliased)


def sum_bounds(regions: Sequence[Placed]) -> NDArray[np.int64]:
    """Where each region starts in an array with a checksum for each of its blocks, then that array's length."""
    return np.cumsum([0, *(len(placed.blocks) for placed in regions)], dtype=np.int64)
