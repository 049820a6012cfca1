"""Routes: where a region of a trainer tensor lives in a receiver's memory."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class Route:
    """`destination` holds `tensor.contiguous().as_strided(destination.shape, strides, offset)` of the tensor `name`."""

    name: str
    offset: int
    strides: tuple[int, ...]
    destination: torch.Tensor

    @classmethod
    def whole(cls, name: str, destination: torch.Tensor) -> "Route":
        return cls(name, 0, torch.empty(destination.shape, device="meta").stride(), destination)

    @property
    def direct(self) -> bool:
        """Whether frames can be written through this route: each source dim must step over all the dims inside it."""
        span = 1
        for stride, size in sorted(zip(self.strides, self.destination.shape, strict=True)):
            if size > 1:
                if stride < span:
                    return False
                span += (size - 1) * stride
        return True
