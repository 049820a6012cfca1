"""Judges torch's out-of-memory message by its figures."""

import re
from functools import lru_cache
from typing import Literal

from crosscard.explain.decoration import unframe
from crosscard.explain.passages import flatten

Figures = Literal["full", "room", "room-for-4GiB", "unclear"]

_MIB = 1 << 20
_SINGLE_LIMIT = 4096 * _MIB
_LARGEST_LIMITED_CARD = 16384 * _MIB
_HEADROOM = 256 * _MIB  # A request this close to the free figure can fail by rounding and the driver's own use.

_MESSAGE = re.compile(rb"(?:xpu|dpcpp)outofmemory(?:(?!outofmemory|pleaseuse).){0,900}")
_SIZE = rb"(\d{1,20}(?:,\d{3}){0,6}(?:\.\d{1,9})?)([kmgt]i?b|bytes?|b)"
# Each figure is held by the words before it, so that a stray prefix makes it unreadable rather than another number.
_ASKED, _TOTAL, _FREE, _ALLOWED, _ALLOCATED, _SPARE, _RESERVED = (
    re.compile(pattern.replace(b"SIZE", _SIZE))
    for pattern in (
        rb"triedtoallocateSIZE",
        rb"totalcapaci?tyofSIZE|;SIZEtotalcapacity",
        rb"ofwhichSIZE(?:is)?free|[;(]SIZEfree",
        rb"(?:free\.|;)SIZEallowed",
        rb"memorySIZEisallocated|;SIZEalreadyallocated",
        rb"andSIZEisreserved",
        rb";SIZEreservedintotal",
    )
)


@lru_cache(maxsize=1024)
def judge(*lines: str) -> Figures:
    """What the message that starts in the first of `lines` shows. It may be wrapped, with a frame on each piece."""
    messages = (_MESSAGE.search(flatten(text)) for text in (unframe(lines), "\n".join(lines)))
    return next(filter(None, (_judge(message[0]) for message in messages if message)), "unclear")


def _judge(message: bytes) -> Figures | None:
    asked, total, free, allowed = (_size(field, message) for field in (_ASKED, _TOTAL, _FREE, _ALLOWED))
    allocated = _size(_ALLOCATED, message)
    held = _size(_RESERVED, message) or (allocated or 0) + (_size(_SPARE, message) or 0)
    if asked is None:
        return None
    # Some drivers call the whole card free whatever torch holds, and older torch gives no free figure.
    bounds = [limit - held for limit in (total, allowed) if limit is not None] + ([] if free is None else [free])
    if any(asked + _HEADROOM > bound for bound in bounds):
        return "full"
    # The card seems to have room. That holds only if no figure was lost.
    lost_free = free is None and (allocated is None or b"ofwhich" in message or b"free" in message)
    if total is None or lost_free or (allocated is None and b"bypytorch" in message):
        return None
    knows_free = free is not None and free < total - held + _HEADROOM
    if asked >= _SINGLE_LIMIT and (knows_free or total <= _LARGEST_LIMITED_CARD or held < total / 4):
        return "room-for-4GiB"
    if knows_free or not held:
        return "room"
    # A card that has already given much has most likely lost the rest to another process.
    return "full" if held >= total / 4 else None


def _size(field: re.Pattern[bytes], message: bytes) -> float | None:
    match = field.search(message)
    if match is None:
        return None
    number, unit = filter(None, match.groups())
    return float(number.replace(b",", b"")) * (1 << 10 * b"bkmgt".index(unit[0]))
