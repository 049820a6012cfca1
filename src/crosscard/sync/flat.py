"""Flat bytes on any device.

On the CPU they are NumPy views: a call costs a tenth of torch's, and starts none of the spinning threads that would
take the cores the peer process needs.
"""

from typing import Any

import numpy as np
import torch
from torch._C import _from_dlpack, _to_dlpack

Flat = Any
"""A one-dimensional array of bytes: NumPy's on the CPU, and torch's on a card. Both slice alike."""
UNWRAPPED = (torch.Tensor, torch.nn.Parameter)
"""The types whose data is at their address. A subclass may keep it elsewhere."""


def flat(data: torch.Tensor) -> Flat:
    """On the CPU, the view is valid until the tensor's storage is resized."""
    # `numpy` forbids its tensor's storage ever to be resized, which is how weights are offloaded. So it gets an alias.
    return _from_dlpack(_to_dlpack(data)).numpy() if data.is_cpu else data


class _Bytes:
    """Shows NumPy a contiguous tensor's memory, and keeps the tensor for as long as the array lives."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor.detach()
        address = tensor.data_ptr()
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (tensor.nbytes,), "data": (address, False)}


def bytes_of(tensor: torch.Tensor) -> Flat:
    """The memory of a contiguous tensor."""
    if tensor.is_cpu and type(tensor) in UNWRAPPED:
        return np.asarray(_Bytes(tensor))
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
