"""The checksum: each 32-bit lane times a key of its place, summed modulo 2^64.

It is linear, so the sums of any regions that tile a tensor add up to the tensor's, and a change updates it without a
second read. Keys are odd and distinct, so within a block no flipped bit and no swap of two words can go unseen.
Other errors cancel only where their keys happen to, at worst once in 2^31, so the keys must have no pattern. One round
of mixing leaves them nearly linear in the place, and a few evenly spaced errors would cancel.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from crosscard.sync.flat import Flat
from crosscard.sync.format.image import LANES

Totals = NDArray[np.uint64]

LANE_MIX = 0x9E3779B1
LANE_REMIX = 0x85EBCA6B
BLOCK_MIX = 0x5851F42D4C957F2D
BLOCK_REMIX = 0x94D049BB133111EB


def _keys(indices: Totals, mixes: tuple[int, int], bits: int) -> Totals:
    keys: Totals = indices * np.uint64(2) + np.uint64(1)
    for mix in mixes:
        keys = (keys * np.uint64(mix)) & np.uint64((1 << bits) - 1)
        keys ^= keys >> np.uint64(bits // 2 - 1)
    return keys | np.uint64(1)


LANE_KEYS = _keys(np.arange(LANES, dtype=np.uint64), (LANE_MIX, LANE_REMIX), 32)
WORD_KEYS = np.stack([LANE_KEYS, LANE_KEYS << np.uint64(16)], axis=1).ravel()
# Two lanes are summed as one 64-bit pair, which spares a slow cast. The high lane's key undoes its share of the pair.
_PAIR_KEYS = LANE_KEYS[0::2].copy()
_HIGH_KEYS = LANE_KEYS[1::2] - (_PAIR_KEYS << np.uint64(32))


def block_keys(blocks: int) -> Totals:
    """What the sum of each of an image's blocks is multiplied by."""
    return _keys(np.arange(blocks, dtype=np.uint64), (BLOCK_MIX, BLOCK_REMIX), 64)


@cache
def _lane_keys_on(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(LANE_KEYS.view(np.int64)).to(device)


def block_sums(data: Flat) -> Totals:
    """The sum of each whole block in `data`, before its block key."""
    if isinstance(data, np.ndarray):
        pairs = data.view(np.uint64).reshape(-1, LANES // 2)
        sums: Totals = np.einsum("ij,j->i", pairs, _PAIR_KEYS)
        sums += np.einsum("ij,j->i", pairs >> np.uint64(32), _HIGH_KEYS)
    else:
        lanes = data.view(torch.int32).view(-1, LANES).long() & 0xFFFFFFFF
        sums = (lanes * _lane_keys_on(data.device)).sum(1).cpu().numpy().view(np.uint64)
    return sums


def span_totals(sums: Totals, bounds: Sequence[int] | NDArray[np.int64]) -> Totals:
    """The total of `sums` between each bound and the next."""
    running = np.zeros(len(sums) + 1, np.uint64)
    sums.cumsum(out=running[1:])
    at_bounds = running.take(bounds)
    return at_bounds[1:] - at_bounds[:-1]
