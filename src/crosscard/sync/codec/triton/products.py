# mypy: ignore-errors
"""A kernel that adds two low-rank products to one base, for the last version of a tensor and the new one."""

import triton
import triton.language as tl

from crosscard.sync.codec.triton.casts import rounded

ROWS = tl.constexpr(32)
COLUMNS = tl.constexpr(128)
DEPTH = tl.constexpr(16)
"""The least that `tl.dot` takes. A smaller rank is padded with zeros, which change no sum."""


@triton.jit
def _product(left, right, row, column, rows, columns, RANK: tl.constexpr):
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, RANK, DEPTH):
        inner = first + tl.arange(0, DEPTH)
        one = tl.load(left + row * RANK + inner[None, :], mask=(row < rows) & (inner[None, :] < RANK), other=0.0)
        inside = (inner[:, None] < RANK) & (column < columns)
        other = tl.load(right + inner[:, None] * columns + column, mask=inside, other=0.0)
        total = tl.dot(one, other, total, input_precision="ieee")
    return total


@triton.jit
def _store_sum(out, base, product, scale, at, inside):
    value = rounded(base.to(tl.float32) + product * scale, base.dtype)
    if base.dtype != out.dtype.element_ty:
        value = rounded(value.to(tl.float32), out.dtype.element_ty)
    tl.store(out + at, value, mask=inside)


@triton.jit
def add_products(
    base, rows, columns, old, old_left, old_right, old_scale, new, new_left, new_right, new_scale, RANK: tl.constexpr
):
    """Rounds where torch's separate calls do, if it is launched with `enable_fp_fusion=False`."""
    across = tl.cdiv(columns, COLUMNS)
    row = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    at, inside = row * columns + column, (row < rows) & (column < columns)
    values = tl.load(base + at, mask=inside)
    _store_sum(old, values, _product(old_left, old_right, row, column, rows, columns, RANK), old_scale, at, inside)
    _store_sum(new, values, _product(new_left, new_right, row, column, rows, columns, RANK), new_scale, at, inside)
