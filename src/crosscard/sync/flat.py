"""Flat bytes on any device.

On the CPU they are NumPy views: a call costs a tenth of torch's, and starts none of the spinning threads that would
take the cores the peer process needs.
"""

from typing import Any

import numpy as np
import torch

Flat = Any
"""A one-dimensional array of bytes: NumPy's on the CPU, and torch's on a card. Both slice alike."""


def flat(data: torch.Tensor) -> Flat:
    return data.numpy() if data.is_cpu else data


def bytes_of(tensor: torch.Tensor) -> Flat:
    """The memory of a contiguous tensor."""
    return flat(tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8))


def as_tensor(data: Flat) -> torch.Tensor:
    return torch.from_numpy(data) if isinstance(data, np.ndarray) else data


def copy(destination: Flat, source: Flat) -> None:
    if isinstance(destination, np.ndarray) and isinstance(source, np.ndarray):
        destination[...] = source
    else:
        as_tensor(destination).copy_(as_tensor(source))


def pad(destination: Flat, source: Flat) -> None:
    """Copy `source` to the start of `destination`, and zero the rest."""
    copy(destination[: len(source)], source)
    if len(source) < len(destination):
        destination[len(source) :] = 0
