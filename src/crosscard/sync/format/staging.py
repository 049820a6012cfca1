"""How much of a version may wait on a receiver. Both sides count alike, so the sender knows when to stop."""

import os

from crosscard.errors import UsageError
from crosscard.sync.messages import Frame

VARIABLE = "CROSSCARD_STAGE_MB"
_DEFAULT_MIB = 1024
_ALIGNMENT = 256


def stage_limit() -> int:
    """The most bytes that this process lets a version stage."""
    text = os.environ.get(VARIABLE, "").strip() or str(_DEFAULT_MIB)
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise UsageError(f"{VARIABLE} is {text!r:.40}. Give a whole number of MiB, or 0 to stage nothing.")
    return int(text) << 20


def staged_size(frame: Frame) -> int:
    """An empty frame counts too, which bounds their number."""
    return max(1, -(-frame.size // _ALIGNMENT)) * _ALIGNMENT
