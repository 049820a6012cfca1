"""Launches the kernel that turns values into a server's 8-bit codes."""

from functools import cache

import torch

from crosscard.sync.codec.triton import casts
from crosscard.sync.codec.triton.launch import Launcher, in_triton, settings_for

_VALUES = casts.VALUES.value


@cache
def _launcher(where: torch.device, source: torch.dtype, to: torch.dtype) -> tuple[Launcher, object]:
    return Launcher(casts.look_up, {"num_warps": settings_for(where).casting}), in_triton(to)


def look_up(values: torch.Tensor, to: torch.dtype, table: torch.Tensor, out: torch.Tensor) -> None:
    """All three are contiguous and start on 16 bytes, and `out` has a multiple of that."""
    launch, constant = _launcher(values.device, values.dtype, to)
    launch(-(-len(out) // _VALUES), values, table, out, len(out) // 16, constant)
