"""Looks for hundreds of phrases in a text, of which most are absent."""

from collections.abc import Iterable
from itertools import accumulate, compress

import numpy as np
from numpy.typing import NDArray

_BITS = 18


class Phrases:
    """One pass notes the text's runs of four bytes. A phrase is searched for only if all of its own are among them."""

    def __init__(self, phrases: Iterable[bytes]) -> None:
        distinct = set(phrases)
        self._short = [phrase for phrase in distinct if len(phrase) < 4]
        self._long = [phrase for phrase in distinct if len(phrase) >= 4]
        runs = [_runs(phrase) for phrase in self._long]
        self._runs = np.concatenate(runs)
        self._starts = [0, *accumulate(map(len, runs[:-1]))]

    def find(self, text: bytes) -> dict[bytes, int]:
        """Where each phrase that is in `text` first stands."""
        present = np.zeros(1 << _BITS, bool)
        present[_runs(text)] = True
        likely = compress(self._long, np.logical_and.reduceat(present[self._runs], self._starts))
        return {phrase: start for phrase in (*self._short, *likely) if (start := text.find(phrase)) >= 0}


def _runs(text: bytes) -> NDArray[np.uint32]:
    """A hash of each run of four bytes."""
    runs: NDArray[np.uint32] = np.ndarray((max(0, len(text) - 3),), np.uint32, text, strides=(1,))
    return runs * np.uint32(2654435761) >> np.uint32(32 - _BITS)
