"""Cuts a log into bounded passages, in a form that prefixes, colour and wrapping do not change.

Messages are matched against *flat* text: lower-case ASCII with no line prefixes, quotes, spaces or line ends. A message
is then the same string wherever a terminal or a mail client broke it, even inside a word or a number.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate, chain, pairwise

from crosscard.explain.decoration import plain, shared_prefix

BLOCK = 1 << 18
_LOOKAHEAD = 1 << 13  # Holds the longest message, wrapped narrowly with a prefix on each piece.
LOOKBEHIND = 1 << 14  # Holds a long traceback.
_QUOTE_CHARS = 600
_QUOTE_LINES = 12

_IGNORED = bytes(byte for byte in range(33) if byte != ord("\n")) + b"'\"`\\\x7f"
_PREFIXES = re.compile(
    rb"""\n(?:
        \[ (?!0x) [\w.:,/+-]{1,48} \] :?                                 # [server], [rank0]:, [ 12.5], [core.py:93]
      | \( [\w.:-]{0,48} pid=\d{1,10} [^()\n]{0,40} \)                   # vLLM and Ray workers
      | (?:error|warning|info|debug) \d\d-\d{4}:\d\d:\d\d                # vLLM's logger
      | \d{4}-\d\d-\d\d t? \d\d:\d\d:\d\d (?:[.,]\d{1,9})? (?:z|[+-]\d\d:?\d\d)?
      | \d{4}:\d\d:\d\d-\d\d:\d\d:\d\d: \(? \d{1,10} \)?                 # oneCCL
      | [a-z]{3} \d{3,4}:\d\d:\d\d [\w.-]{1,64} (?:\[\d{1,10}\])? :      # syslog
      | (?!ccl_) [\w.-]{0,48} \| (?=[^\n])                               # docker compose
      | <std(?:out|err)>: | std(?:out|err)[fp]                           # mpirun, Kubernetes
      | [iwef]\d{6}:\d\d:\d\d\.\d{1,20} [\w./]{1,80} :\d{1,6} \]          # torchrun
      | \d\d:\d\d:\d\d (?:[.,]\d{1,9})?
      | - (?:[\w.]{1,60}-)? (?:error|warning|info|debug) -               # Python's logging
      | >                                                                # a quoted reply
    ){1,8}""",
    re.VERBOSE,
)
_NAMES_A_LAYER = re.compile(rb"ccl|drm|error|ze_|[\da-f]{4}:[\da-f]{2}:[\da-f]{2}\.\d")


def flatten(text: str) -> bytes:
    return _flat_lines(text).replace(b"\n", b"")


def _flat_lines(text: str) -> bytes:
    squeezed = text.encode("ascii", "ignore").translate(None, _IGNORED).lower()
    return _PREFIXES.sub(b"\n", b"\n" + squeezed)[1:].replace(b"|", b"")


class Passage:
    """A block of the log, with enough of its neighbours to hold a message that starts in it, and its setting."""

    def __init__(self, block: str, following: str, offset: int, preceding: bytes = b"") -> None:
        own = flatten(block)
        self.offset = offset
        """Where the block starts in the whole log's flat text."""
        self.size = len(own)
        self.flat = own + flatten(following)
        self.block = block
        self._following = following
        self._preceding = preceding

    def before(self, start: int, size: int) -> bytes:
        """Up to `size` bytes of flat text that end at `flat[start]`."""
        return self.flat[start - size : start] if start >= size else self._preceding[start - size :] + self.flat[:start]

    @cached_property
    def lines(self) -> list[str]:
        return f"{self.block}\n{self._following}".split("\n")

    @cached_property
    def _ends(self) -> list[int]:
        return list(accumulate(map(len, _flat_lines(f"{self.block}\n{self._following}").split(b"\n"))))

    def line_start(self, number: int) -> int:
        return self._ends[number - 1] if number else 0

    def line_at(self, position: int) -> int:
        return bisect_right(self._ends, position)

    def quote(self, start: int, end: int) -> tuple[str, ...]:
        """The lines that `flat[start:end]` came from."""
        first = self.line_at(start)
        lines = self.lines[first : self.line_at(end - 1) + 1]
        if len(line := lines[0]) > _QUOTE_CHARS:
            skipped = start - self.line_start(first)
            column = bisect_right(range(len(line)), skipped, key=lambda stop: len(flatten(line[:stop])))
            lines[0] = line[max(0, column - _QUOTE_CHARS // 6) :]
        return tuple(line[:_QUOTE_CHARS].strip() for line in lines if line.strip())[:_QUOTE_LINES]


def passages(lines: Iterable[str]) -> Iterator[Passage]:
    offset, preceding = 0, b""
    for block, following in pairwise(chain(map(_plain, _blocks(lines)), [""])):
        passage = Passage(block, following[:_LOOKAHEAD], offset, preceding)
        offset += passage.size
        preceding = passage.before(passage.size, LOOKBEHIND)
        yield passage


def _plain(block: str) -> str:
    text = plain(block)
    prefix = shared_prefix(text)
    first = prefix.search(text) if prefix else None
    # The first line keeps the label, in case it is a message's own start. So do all, where it is known or has meaning.
    if prefix is None or first is None or not (label := flatten(first[0] + "x")[:-1]) or _NAMES_A_LAYER.search(label):
        return text
    return text[: first.end()] + prefix.sub("", text[first.end() :])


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
