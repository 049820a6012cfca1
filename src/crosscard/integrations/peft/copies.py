"""The trainer's copy of an adapter, which is what travels."""

from collections import defaultdict
from collections.abc import Mapping
from operator import attrgetter

import torch

from crosscard.policy.adapter import AdapterTensors
from crosscard.sync.weights import Owned, device_of

Matrices = Mapping[str, torch.Tensor]

_read_device = attrgetter("device")


class _Tensors(AdapterTensors, Owned):
    """The copy, by name."""


class AdapterCopy:
    """Each A, and each B times its scale, in `dtype` and on one device.

    A product for each B would take longer to allocate than to compute, so those that are alike are stacked.
    """

    def __init__(self, a: Matrices, b: Matrices, scales: list[float], dtype: torch.dtype) -> None:
        self._a, self._b = list(a.values()), list(b.values())
        self._made_for = scales, dtype, list(map(_read_device, self._b))
        device = device_of(self._a)
        alike: dict[tuple[float, int, torch.device, torch.dtype], dict[str, torch.Tensor]] = defaultdict(dict)
        for (name, matrix), scale in zip(b.items(), scales, strict=True):
            alike[scale, matrix.shape[1], matrix.device, matrix.dtype][name] = matrix
        self._stacks: list[tuple[list[torch.Tensor], float, torch.Tensor]] = []
        with torch.inference_mode(False):
            copies = {name: torch.empty(each.shape, dtype=dtype, device=device) for name, each in a.items()}
            self._a_copies = list(copies.values())
            for (scale, rank, *_), matrices in alike.items():
                rows = list(map(len, matrices.values()))
                stack = torch.empty(sum(rows), rank, dtype=dtype, device=device)
                self._stacks.append((list(matrices.values()), scale, stack))
                copies.update(zip(matrices, stack.split(rows), strict=True))
        self.tensors = _Tensors({name: copies[name] for name in (*a, *b)})

    def suits(self, scales: list[float], dtype: torch.dtype) -> bool:
        """Whether these are still the same, and the model has not gone to another device."""
        return self._made_for == (scales, dtype, list(map(_read_device, self._b)))

    def refreshed(self) -> AdapterTensors:
        torch._foreach_copy_(self._a_copies, self._a)
        for matrices, scale, stack in self._stacks:
            stack.copy_(torch.cat(matrices).mul_(scale))
        return self.tensors
