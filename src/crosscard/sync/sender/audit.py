"""Compares the receivers' checksums with the sender's."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from crosscard.errors import MismatchError, ProtocolError
from crosscard.sync.format.checksum import Totals
from crosscard.sync.format.image import Image
from crosscard.sync.messages import Holding


class Audit:
    """Within a replica, copies of a region must agree, and a tensor's distinct regions must add up to it."""

    def __init__(self, image: Image, holdings: Sequence[tuple[Hashable, Holding]]) -> None:
        regions = [(replica, *region) for replica, holding in holdings for region in holding.regions]
        first_copies: dict[Hashable, int] = {}
        tilings: dict[tuple[Hashable, int, bool], list[int]] = defaultdict(list)
        copies = []
        for number, (replica, entry, size, footprint) in enumerate(regions):
            if entry >= len(image.entries):
                raise ProtocolError(f"A receiver holds entry {entry} of {len(image.entries)}.")
            copies.append(first_copies.setdefault((replica, entry, footprint), number))
            if copies[-1] == number:
                tilings[replica, entry, size == image.sizes[entry]].append(number)
        for (_, entry, _), numbers in tilings.items():
            if (held := sum(regions[number][2] for number in numbers)) != image.sizes[entry]:
                raise MismatchError(
                    f"The workers of one replica hold {held:,} of the {image.sizes[entry]:,} bytes of "
                    f"{image.entries[entry].name!r}. Check its shape, and that `receivers` counts every worker.",
                    finding="sync-shape-mismatch",
                )
        self._entries = np.array([region[1] for region in regions], dtype=np.int64)
        self._copies = np.array(copies, dtype=np.int64)
        self._tiles = np.array([number for numbers in tilings.values() for number in numbers], dtype=np.int64)
        self._tiling_starts = np.cumsum([0, *map(len, tilings.values())])[:-1]
        self._tiling_entries = self._entries[self._tiles[self._tiling_starts]]

    def failures(self, expected: Totals, reported: Sequence[bytes]) -> set[int]:
        """The entries that some receiver holds wrongly."""
        data = b"".join(reported)
        if len(data) != 8 * len(self._entries):
            raise ProtocolError(f"The receivers sent {len(data)} bytes of checksums for {len(self._entries)} regions.")
        totals = np.frombuffer(data, np.uint64)
        tiled = np.add.reduceat(totals[self._tiles], self._tiling_starts)
        return {
            *self._entries[totals != totals[self._copies]].tolist(),
            *self._tiling_entries[tiled != expected[self._tiling_entries]].tolist(),
        }
