"""Judges torch's out-of-memory message by its figures."""

import re

_MIB = 1 << 20
_SINGLE_LIMIT = 4096 * _MIB
_HEADROOM = 256 * _MIB  # A request this close to the free figure can fail by rounding and the driver's own use.

_SIZE = rb"(\d[\d,]{0,24}(?:\.\d{1,9})?)([kmgt]i?b|bytes?|b)"
_ASKED, _TOTAL, _FREE, _ALLOCATED, _SPARE, _RESERVED = (
    re.compile(pattern.replace(b"SIZE", _SIZE))
    for pattern in (
        rb"triedtoallocateSIZE",
        rb"totalcapacityofSIZE|SIZEtotalcapacity",
        rb"SIZE(?:is)?free",
        rb"SIZE(?:isallocated|alreadyallocated)",
        rb"SIZEisreserved",
        rb"SIZEreservedintotal",
    )
)


def judge(message: bytes) -> str | None:
    """The finding for an XPU allocator's flat message, or None when it gives too few figures."""
    asked, total, free = (_size(field, message) for field in (_ASKED, _TOTAL, _FREE))
    held = _size(_RESERVED, message) or (_size(_ALLOCATED, message) or 0) + (_size(_SPARE, message) or 0)
    # Some drivers call the whole card free whatever torch holds, and older torch gives no free figure.
    bounds = [bound for bound in (free, None if total is None else total - held) if bound is not None]
    if asked is None or not bounds:
        return None
    if asked + _HEADROOM > min(bounds):
        return "true-oom"
    if asked >= _SINGLE_LIMIT:
        return "single-alloc-limit"
    # With no free figure, a card that has already given memory has most likely lost the rest to another process.
    return "true-oom" if free is None and held else "false-oom"


def _size(field: re.Pattern[bytes], message: bytes) -> float | None:
    match = field.search(message)
    if match is None:
        return None
    number, unit = filter(None, match.groups())
    return float(number.replace(b",", b"")) * (1 << 10 * b"bkmgt".index(unit[0]))
