"""Tells NaNs and infinities by their bits: a float whose exponent is all ones is one or the other."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from crosscard.errors import UsageError
from crosscard.sync.flat import Flat
from crosscard.sync.format.manifest import some

_EXPONENTS = {
    torch.float32: 0x7F800000,
    torch.bfloat16: 0x7F807F80,
    torch.float16: 0x7C007C00,
    torch.float8_e5m2: 0x7C7C7C7C,
    torch.float8_e4m3fn: 0x7F7F7F7F,  # which has no infinity, and only this NaN
}


def exponent_bits(dtype: torch.dtype) -> int:
    """Their mask in a 32-bit lane. It is 0 for any dtype that servers hold no weights in, which is not looked at."""
    return _EXPONENTS.get(dtype, 0)


def not_finite(names: Sequence[str]) -> UsageError:
    return UsageError(
        f"{some(names)} holds a NaN or an infinity in the server's dtype. The training has "
        "diverged, or a value is too large for that dtype (float16 ends at 65,504: serve in bfloat16).",
        finding="weights-not-finite",
    )


def _any_full(lanes: Any, exponents: int) -> bool:
    # Adding an exponent's lowest bit carries out of it only if it is all ones.
    lowest = exponents & ~(exponents << 1)
    carries = lanes & exponents
    carries += lowest
    if isinstance(carries, np.ndarray):
        return bool(np.bitwise_or.reduce(carries) & (exponents + lowest))
    return bool((carries & ~exponents).any())


def any_in_blocks(data: Flat, exponents: int) -> bool:
    return _any_full(data.view(np.uint32) if isinstance(data, np.ndarray) else data.view(torch.int32), exponents)


def any_in_words(words: Any, places: Any, exponents: int) -> bool:
    """The same for 16-bit `words` that were taken from these `places` of whole blocks."""
    lanes = words.astype(np.uint32)
    if not exponents & 0xFFFF:  # only the high word of each lane has an exponent
        lanes <<= (places.astype(np.uint32) & 1) << 4
    return _any_full(lanes, exponents)
