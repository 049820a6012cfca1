"""Cuts a log into bounded passages, in a form that prefixes, colour and wrapping do not change.

Messages are matched against *flat* text: lower-case ASCII with no line prefixes, quotes, spaces or line ends. A message
is then the same string wherever a terminal or a mail client broke it, even inside a word or a number.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, pairwise

BLOCK = 1 << 18
_LOOKAHEAD = 1 << 13  # Holds the longest message, wrapped narrowly with a prefix on each piece.
_QUOTE_CHARS = 600
_QUOTE_LINES = 12

_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_IGNORED = bytes(byte for byte in range(33) if byte != ord("\n")) + b"'\"`\\\x7f"
_PREFIXES = re.compile(
    rb"""\n(?:
        \[ (?!0x) [\w.:,/+-]{1,48} \] :?                                 # [server], [rank0]:, [ 12.5], [core.py:93]
      | \( [\w.:-]{0,48} pid=\d{1,10} [^()\n]{0,40} \)                   # vLLM and Ray workers
      | (?:error|warning|info|debug) \d\d-\d{4}:\d\d:\d\d                # vLLM's logger
      | \d{4}-\d\d-\d\d t? \d\d:\d\d:\d\d (?:[.,]\d{1,9})? (?:z|[+-]\d\d:?\d\d)?
      | \d{4}:\d\d:\d\d-\d\d:\d\d:\d\d: \(? \d{1,10} \)?                 # oneCCL
      | [a-z]{3} \d{3,4}:\d\d:\d\d [\w.-]{1,64} (?:\[\d{1,10}\])? :      # syslog
      | [\w.-]{0,48} \|                                                  # docker compose
      | >                                                                # a quoted reply
    ){1,8}""",
    re.VERBOSE,
)


def flatten(text: str) -> bytes:
    return _flat_lines(text).replace(b"\n", b"")


def _flat_lines(text: str) -> bytes:
    return _PREFIXES.sub(b"\n", b"\n" + text.encode("ascii", "ignore").translate(None, _IGNORED).lower())[1:]


class Passage:
    """A block of the log, followed by enough of the next to finish a message that starts in it."""

    def __init__(self, block: str, following: str, offset: int) -> None:
        own = flatten(block)
        self.offset = offset
        """Where the block starts in the whole log's flat text."""
        self.size = len(own)
        self.flat = own + flatten(following)
        self._text = f"{block}\n{following}"

    def quote(self, start: int, end: int) -> tuple[str, ...]:
        """The lines that `flat[start:end]` came from."""
        ends = list(accumulate(map(len, _flat_lines(self._text).split(b"\n"))))
        first, last = bisect_right(ends, start), bisect_right(ends, end - 1)
        lines = self._text.split("\n")[first : last + 1]
        if len(line := lines[0]) > _QUOTE_CHARS:
            skipped = start - (ends[first - 1] if first else 0)
            column = bisect_right(range(len(line)), skipped, key=lambda stop: len(flatten(line[:stop])))
            lines[0] = line[max(0, column - _QUOTE_CHARS // 6) :]
        return tuple(line[:_QUOTE_CHARS].strip() for line in lines if line.strip())[:_QUOTE_LINES]


def passages(lines: Iterable[str]) -> Iterator[Passage]:
    offset = 0
    for block, following in pairwise(chain(map(_plain, _blocks(lines)), [""])):
        passage = Passage(block, following[:_LOOKAHEAD], offset)
        offset += passage.size
        yield passage


def _plain(block: str) -> str:
    # Log rotation leaves runs of NUL, and progress bars end their lines with a bare CR.
    return _COLOUR.sub("", block.replace("\0", "")).replace("\r", "\n")


def _blocks(lines: Iterable[str]) -> Iterator[str]:
    held: list[str] = []
    size = 0
    for line in lines:
        start = 0
        while start < len(line):
            # Cut at a line end where there is one. A cut elsewhere reads as a wrapped line.
            stop = line.find("\n", start + BLOCK, start + 2 * BLOCK) + 1 or start + 2 * BLOCK
            held.append(line[start:stop])
            size += len(held[-1])
            start = stop
            if size >= BLOCK:
                yield "\n".join(held)
                held, size = [], 0
    yield "\n".join(held)
