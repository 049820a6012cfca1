# mypy: ignore-errors
# ruff: noqa: SIM300
"""Kernels' casts to 16 bits, and the kernel that turns those values into a server's 8-bit codes."""

import os

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")
VALUES = tl.constexpr(4096)
"""That each program of `look_up` takes."""


@triton.jit
def rounded(values, DTYPE: tl.constexpr):
    """To the nearest, ties to even. For bfloat16 that is spelled out to Triton's interpreter, which truncates."""
    if INTERPRETED and DTYPE == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(DTYPE)


@triton.jit
def narrowed(bits, TO: tl.constexpr):
    """The word that `TO` has for the float32 with these bits."""
    return rounded(bits.to(tl.float32, bitcast=True), TO).to(tl.uint16, bitcast=True).to(tl.uint32)


@triton.jit(do_not_specialize=["sixteens"])
def look_up(values, table, out, sixteens, TO: tl.constexpr):
    """Replace each of `16 * sixteens` values, cast to `TO`, with the byte that `table` has for its word."""
    first, index = tl.program_id(0).to(tl.int64) * VALUES, tl.arange(0, VALUES)
    inside = index < tl.minimum(sixteens - first // 16, VALUES // 16).to(tl.int32) * 16
    words = tl.load(values + first + index, mask=inside, other=0.0)
    if TO != words.dtype:
        words = rounded(words.to(tl.float32), TO)
    tl.store(out + first + index, tl.load(table + words.to(tl.uint16, bitcast=True).to(tl.int32)), mask=inside)
