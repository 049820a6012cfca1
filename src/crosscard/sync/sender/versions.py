"""The numbers of versions."""

import operator

from crosscard.errors import UsageError

_LARGEST = 2**63 - 1


def next_version(last: int | None, asked: int | None) -> int:
    """The caller's number, which must grow, or else one more than the last."""
    if asked is None:
        return (last or 0) + 1
    least = 0 if last is None else last + 1
    try:
        number = -1 if isinstance(asked, bool) else operator.index(asked)
    except TypeError:
        number = -1
    if not least <= number <= _LARGEST:
        raise UsageError(f"version is {asked!r:.40}. Versions must grow: give a whole number from {least} up.")
    return number
