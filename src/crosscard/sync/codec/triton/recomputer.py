"""Computes the last and the new value of one entry at a time on a card, for the encoder to compare."""

import logging
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch

from crosscard.sync.codec.recipe import Term
from crosscard.sync.codec.recomputed import Recomputed
from crosscard.sync.codec.tensor_bytes import FLOATS, INTEGERS
from crosscard.sync.codec.triton import products
from crosscard.sync.codec.triton.launch import Launcher, settings_for

_ROWS, _COLUMNS = products.ROWS.value, products.COLUMNS.value
_TRIAL_VALUES = 1 << 19

log = logging.getLogger("crosscard")


class Piece(NamedTuple):
    """Some blocks of one entry."""

    entry: int
    first: int
    blocks: int


class _Kind(NamedTuple):
    """All that decides how torch rounds a sum."""

    where: torch.device
    shape: torch.Size
    rank: int
    base: torch.dtype
    out: torch.dtype
    precision: tuple[str, str]


class Recomputer:
    """Two buffers for the length of a version. The card works in order, so they are refilled with no wait.

    torch's calls write each product out in fp32 and read it back, which moves four times the bytes that one kernel
    does. The kernel takes the usual case, for each shape on which it has been seen to give torch's very bits.
    """

    def __init__(self, baseline: Recomputed) -> None:
        self._baseline, self._image = baseline, baseline.image
        backends: Any = torch.backends
        precision = backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision
        if precision not in baseline.memo:  # each trial is over before the buffers take their memory
            baseline.memo[precision] = {index: self._launcher(index, precision) for index in baseline.recipes}
        self._fused: dict[int, Launcher | None] = baseline.memo[precision]
        self.old, self.new = baseline.buffer(), baseline.buffer()
        self._typed = {dtype: (self.old.view(dtype), self.new.view(dtype)) for dtype in FLOATS}
        self._in_old = self._in_new = -1

    def pieces(self, first: int, blocks: int) -> Iterator[Piece]:
        """The parts of these blocks that may have changed."""
        starts, end = self._image.starts, first + blocks
        for index in range(self._baseline.index_at(first), self._baseline.index_at(end - 1) + 1):
            if index in self._baseline.recipes:
                start = max(first, starts[index])
                yield Piece(index, start, min(end, starts[index + 1]) - start)

    def load(self, index: int, old_too: bool) -> None:
        """Have the buffers start with this entry's blocks."""
        if index == self._in_new and (index == self._in_old or not old_too):
            return
        old, new = self._baseline.recipes[index]
        if launcher := self._fused[index]:
            _launch(launcher, new.base, old.terms[0], new.terms[0], *self._typed[self._image.entries[index].dtype])
            self._baseline.pad(self.old, index)
            self._baseline.pad(self.new, index)
            self._in_old = index
        else:
            self._baseline.write(self.new, index, new)
            if old_too:
                self._baseline.write(self.old, index, old)
                self._in_old = index
        self._in_new = index

    def forget_old(self) -> None:
        """The encoder has written changes there which it did not send."""
        self._in_old = -1

    def _launcher(self, index: int, precision: tuple[str, str]) -> Launcher | None:
        """The kernel for this entry, if it can take it."""
        old, new = self._baseline.recipes[index]
        base, out, where = new.base, self._image.entries[index].dtype, self._baseline.device.where
        if not (len(old.terms) == len(new.terms) == 1 and base.dtype in FLOATS and out in FLOATS):
            return None
        rank = new.terms[0].right.shape[0]
        usual = _is_usual(old.terms[0], rank, where) and _is_usual(new.terms[0], rank, where)
        usual = usual and base.is_contiguous() and base.device == where and base.numel() < 2**30
        kind = _Kind(where, base.shape, rank, base.dtype, out, precision)
        pointers = base, *old.terms[0][:2], *new.terms[0][:2]
        aligned = tuple(not each.data_ptr() % 16 for each in pointers)
        return _kept_launcher(kind, aligned) if usual and kernel_agrees(kind) else None


def _is_usual(term: Term, rank: int, where: torch.device) -> bool:
    left, right = term.left, term.right
    plain = left.is_contiguous() and right.is_contiguous() and not (term.transposed or term.rounded)
    return plain and left.dtype == right.dtype == torch.float32 and left.device == where and right.shape[0] == rank


def _new_launcher(where: torch.device) -> Launcher:
    return Launcher(products.add_products, {"enable_fp_fusion": False, **settings_for(where).for_products()})


@cache
def _kept_launcher(kind: _Kind, aligned: tuple[bool, ...]) -> Launcher:
    """One for each variant that Triton could compile."""
    return _new_launcher(kind.where)


def _launch(
    launcher: Launcher, base: torch.Tensor, old: Term, new: Term, old_out: torch.Tensor, new_out: torch.Tensor
) -> None:
    rows, columns = base.shape
    terms = old_out, old.left, old.right, float(old.scale), new_out, new.left, new.right, float(new.scale)
    launcher(-(-rows // _ROWS) * -(-columns // _COLUMNS), base, rows, columns, *terms, new.right.shape[0])


@cache
def kernel_agrees(kind: _Kind) -> bool:
    """A library may add up a product in any order, or in less precision, and chooses by its shape."""
    generator = torch.Generator(kind.where).manual_seed(0)
    left, right = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device=kind.where)
        for shape in ((kind.shape[0], kind.rank), (kind.rank, kind.shape[1]))
    )
    term = Term(left, right, 1.7)
    product = term.product()
    # Only the product depends on the shape. The rest goes in bands, so the trial needs no more memory than the buffers.
    band = _ROWS * max(1, _TRIAL_VALUES // (_ROWS * kind.shape[1]))
    try:
        bands = zip(left.split(band), product.split(band), strict=True)
        agrees = all(_band_agrees(kind, term._replace(left=rows), part) for rows, part in bands)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton fails in many ways
        log.warning("Merged deltas will be slower, as a kernel failed (%s: %.300s).", type(error).__name__, error)
        return False
    if not agrees:
        log.info("Tensors of shape %s are merged by torch, as the kernel rounds them otherwise.", list(kind.shape))
    return agrees


def _band_agrees(kind: _Kind, term: Term, product: torch.Tensor) -> bool:
    # This base cancels the product's high bits, so that its last ones show in a 16-bit result.
    base = product.mul(-term.scale).to(kind.base)
    expected = torch.empty_like(base)
    term.add(base, product, expected)
    expected = expected.to(kind.out)
    results = torch.empty_like(expected), torch.empty_like(expected)
    _launch(_new_launcher(kind.where), base, term, term, *results)
    bits = INTEGERS[kind.out.itemsize]
    return all(torch.equal(result.view(bits), expected.view(bits)) for result in results)
