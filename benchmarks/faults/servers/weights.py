"""Tiny weights that carry their own step, so that a server can tell a whole version from a mixture."""

from functools import lru_cache

import numpy as np
import torch

_BASE = np.random.default_rng(0).integers(0, 2**14, (8, 4096), dtype=np.int16)  # more rows than the ring has slots
STEPS = 2**14
"""Any word below this is a finite bfloat16."""


@lru_cache(4)
def words_at(step):
    words = _BASE.copy()
    words[:, 1 + step % 97 :: 97] = step
    words[:, 0] = step
    return words


def step_of(words):
    """The step that `words` are, bit for bit, or else None."""
    step = int(words[0, 0])
    return step if np.array_equal(words, words_at(step)) else None


def tensors_of(words):
    return {f"w{number}": torch.from_numpy(row).view(torch.bfloat16) for number, row in enumerate(words)}
