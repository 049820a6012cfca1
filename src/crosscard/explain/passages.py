"""Cuts a log into bounded passages, in a form that prefixes, colour and wrapping do not change.

Messages are matched against *flat* text: lower-case ASCII with no line prefixes, quotes, spaces or line ends. A message
is then the same string wherever a terminal or a mail client broke it, even inside a word or a number.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, pairwise

from crosscard.explain.decoration import plain, shared_prefix

BLOCK = 1 << 18
QUOTE_CHARS = 600
_LOOKAHEAD = 1 << 13  # Holds the longest message, wrapped narrowly with a prefix on each piece.
_LOOKBEHIND = 1 << 15  # Holds a long traceback.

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


def squeeze(text: str) -> bytes:
    return text.encode("ascii", "ignore").translate(None, _IGNORED).lower()


def flatten(text: str) -> bytes:
    return b"".join(_flat_lines(text))


def _flat_lines(text: str) -> list[bytes]:
    return _PREFIXES.sub(b"\n", b"\n" + squeeze(text))[1:].replace(b"|", b"").split(b"\n")


def excerpt(line: str, column: int) -> str:
    """As much of `line` as is quoted, with `column` in it."""
    return line[max(0, min(column - QUOTE_CHARS // 6, len(line) - QUOTE_CHARS)) :][:QUOTE_CHARS].strip()


class Passage:
    """A block of the log, with enough of its neighbours to hold a message that starts in it, and its setting."""

    def __init__(self, preceding: str, block: str, following: str, position: int) -> None:
        text = f"{preceding}\n{block}\n{following}"
        flat_lines = _flat_lines(text)
        self.lines = text.split("\n")
        self.flat = b"".join(flat_lines)
        self.starts = [0, *accumulate(map(len, flat_lines))]
        """Where each line starts in `flat`."""
        self.own_lines = range(preceding.count("\n") + 1, len(self.lines) - following.count("\n") - 1)
        self.own = range(self.starts[self.own_lines.start], self.starts[self.own_lines.stop])
        """The block's part of `flat`."""
        self.offset = position - self.own.start
        """Where `flat` starts in the whole log's flat text."""

    def line_at(self, position: int) -> int:
        return bisect_right(self.starts, position) - 1

    def quote(self, start: int, end: int) -> list[str]:
        """The lines that `flat[start:end]` came from."""
        first = self.line_at(start)
        line, *rest = self.lines[first : self.line_at(end - 1) + 1]
        column = bisect_right(range(len(line)), start - self.starts[first], key=lambda stop: len(flatten(line[:stop])))
        return [excerpt(line, column), *(excerpt(each, 0) for each in rest if each.strip())]


def passages(lines: Iterable[str]) -> Iterator[Passage]:
    position, preceding = 0, ""
    for block, following in pairwise(chain(map(_plain, _blocks(lines)), [""])):
        passage = Passage(preceding, block, following[:_LOOKAHEAD], position)
        position, preceding = position + len(passage.own), block[-_LOOKBEHIND:]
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
