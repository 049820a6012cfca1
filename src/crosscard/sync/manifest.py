"""Manifests: the names, dtypes and shapes of a version's tensors."""

from typing import NamedTuple

import torch


class TensorSpec(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    tied_to: str | None = None
    """An earlier tensor that this one is, under another name."""
