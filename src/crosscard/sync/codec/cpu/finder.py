"""Finds the words that differ between two arrays on the CPU."""

import numpy as np
from numpy.typing import NDArray

# NumPy lists true values without branching only if over a tenth are true; below that, each costs a mispredicted branch.
_BRANCHLESS = 0.1
_RARE = 0.004


class ChangeFinder:
    """Counts the differences first, and lists them only if asked."""

    def __init__(self, words: int) -> None:
        self._buffer = np.empty(words, np.bool_)
        self._differs = self._buffer
        self._count = 0

    def compare(self, new: NDArray[np.uint16], old: NDArray[np.uint16]) -> int:
        """How many differ, of a multiple of 8 words."""
        self._differs = np.not_equal(new, old, out=self._buffer[: len(new)])
        self._count = int(np.count_nonzero(self._differs))
        return self._count

    def places(self) -> NDArray[np.int64]:
        """Where the last comparison's differences are. Sparse ones are found eight words at a time."""
        share = self._count / len(self._differs)
        if share > _BRANCHLESS:
            return self._differs.nonzero()[0]
        eights = self._differs.view(np.uint64)
        filler = len(eights) // 8 if share > _RARE else 0
        hit = np.ones(len(eights) + filler, np.bool_)
        np.not_equal(eights, 0, out=hit[: len(eights)])
        hits = hit.nonzero()[0]
        hits = hits[: len(hits) - filler]
        within = eights.take(hits).view(np.bool_).nonzero()[0]
        return (hits.take(within >> 3) << 3) | (within & 7)
