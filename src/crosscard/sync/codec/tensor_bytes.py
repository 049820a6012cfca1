"""Gets a tensor's bytes as the image has them: cast, contiguous and padded with zeros."""

import torch

from crosscard.sync.flat import Flat, as_tensor, bytes_of, pad
from crosscard.sync.format.region import Region

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
"""Those that every kernel takes as they are."""


def is_plain(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the tensor's memory already holds the image's bytes."""
    same = tensor.dtype == dtype and tensor.device == device
    return same and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def stage(out: Flat, tensor: torch.Tensor, dtype: torch.dtype, start: int) -> None:
    """Fill the bytes `out` with those of `tensor` as `dtype`, from byte `start` on."""
    if is_plain(tensor, dtype, tensor.device):
        pad(out, bytes_of(tensor)[start : start + len(out)])
        return
    size = min(len(out), tensor.numel() * dtype.itemsize - start)
    if size < len(out):
        out[size:] = 0
    tensor = tensor.detach()
    if tensor.dtype == dtype and dtype.itemsize in INTEGERS and not (tensor.is_conj() or tensor.is_neg()):
        dtype = INTEGERS[dtype.itemsize]  # exact for every pattern, and for dtypes that have no copy of their own
        tensor = tensor.view(dtype)
    flat, low = as_tensor(out[:size]).view(dtype), start // dtype.itemsize
    region = Region.of(0, torch.empty(tensor.shape, device="meta").stride(), tensor, 1)
    for part in region.within(low, low + len(flat)):
        destination, source = part.views(flat, low, tensor)
        destination.copy_(source)
