"""Gets a tensor's bytes as the image has them: cast, contiguous and padded with zeros."""

import numpy as np
import torch

from crosscard.sync.region import Region

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_plain(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the tensor's memory already holds the image's bytes."""
    same = tensor.dtype == dtype and tensor.device == device
    return same and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a plain tensor."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def copy(destination: torch.Tensor, source: torch.Tensor) -> None:
    """Copy integers. On the CPU, torch's spinning threads would take the cores that the peer process needs."""
    if destination.is_cpu and source.is_cpu:
        np.copyto(destination.numpy(), source.numpy())
    else:
        destination.copy_(source)


def stage(out: torch.Tensor, tensor: torch.Tensor, dtype: torch.dtype, start: int) -> None:
    """Fill the bytes `out` with those of `tensor` as `dtype`, from byte `start` on."""
    size = min(len(out), tensor.numel() * dtype.itemsize - start)
    if size < len(out):
        out[size:].zero_()
    if is_plain(tensor, dtype, tensor.device):
        copy(out[:size], bytes_of(tensor)[start : start + size])
        return
    tensor = tensor.detach()
    if tensor.dtype == dtype and dtype.itemsize in INTEGERS and not (tensor.is_conj() or tensor.is_neg()):
        dtype = INTEGERS[dtype.itemsize]  # exact for every pattern, and for dtypes that have no copy of their own
        tensor = tensor.view(dtype)
    flat, low = out[:size].view(dtype), start // dtype.itemsize
    region = Region.of(0, torch.empty(tensor.shape, device="meta").stride(), tensor, 1)
    for part in region.within(low, low + len(flat)):
        destination, source = part.views(flat, low, tensor)
        destination.copy_(source)
