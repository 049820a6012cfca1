"""Recipes: how a tensor that nobody holds is computed from those that a trainer does."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from crosscard.sync.weights import whole


class Term(NamedTuple):
    """The low-rank product `left @ right`, times `scale`."""

    left: torch.Tensor
    right: torch.Tensor
    scale: float
    transposed: bool = False
    rounded: bool = False
    """It is rounded to the base's dtype before it is added, and not only after."""

    def product(self) -> torch.Tensor:
        """`left @ right` alone."""
        left, right = whole(self.left), whole(self.right)
        if left.is_cpu and left.dtype.itemsize == 2:
            left, right = left.float(), right.float()
        # Autocast leaves alone a call that has `out`.
        return torch.mm(left, right, out=left.new_empty(len(left), right.shape[1]))

    def add(self, base: torch.Tensor, product: torch.Tensor, out: torch.Tensor) -> None:
        """Scale and round `product`, which this may overwrite, and add it to `base`."""
        dtype = self.left.dtype
        # Such a power of two rounds nothing, so the addition can apply it and spare a pass.
        exact = dtype == torch.float32 and not self.rounded and self.scale >= 1 and math.frexp(self.scale)[0] == 0.5
        if not exact:
            product = product.mul_(self.scale).to(dtype).to(base.dtype if self.rounded else dtype)
        torch.add(base, product.T if self.transposed else product, alpha=self.scale if exact else 1, out=out)


@dataclass(frozen=True, eq=False, slots=True)
class Recipe:
    """`base` plus each of `terms` in turn, or else what `compute` returns. Either has the base's dtype and shape."""

    base: torch.Tensor
    terms: tuple[Term, ...] = ()
    frozen: bool = False
    """Training leaves `base` alone, so a copy of the terms is enough to compute this version again later."""
    compute: Callable[[], torch.Tensor] | None = None
    """For a tensor that is no such sum. It is never `frozen`."""

    @torch.no_grad()
    def tensor(self, out: torch.Tensor | None = None) -> torch.Tensor:
        """The value. A sum is put in `out`, if that is given. Sharded parts are gathered, so every rank must call."""
        if self.compute:
            return self.compute()
        value = whole(self.base)
        for term in self.terms:
            out = value.new_empty(value.shape) if out is None else out
            term.add(value, term.product(), out)
            value = out
        return value.detach()
