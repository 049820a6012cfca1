"""Keeps text from logs, drivers and peers from acting on a terminal."""

import re

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with every control character but tab and newline written as its escape."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
