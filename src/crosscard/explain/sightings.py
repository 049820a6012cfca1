"""Notes where each sign stands in a log."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec
from daachorse import DoubleArrayAhoCorasick
from msgspec.structs import replace

from crosscard.errors import tag
from crosscard.explain import memory
from crosscard.explain.catalogue import CATALOGUE
from crosscard.explain.passages import Passage
from crosscard.explain.signs import Setting, Sign, load, spellings

_MESSAGE_LINES = 24


class _Context(msgspec.Struct, forbid_unknown_fields=True):
    settings: dict[str, Setting]
    clues: dict[str, list[Sign]]


def _signs() -> Iterator[tuple[str, Sign]]:
    for id, entry in CATALOGUE.items():
        for sign in entry.signs:
            if entry.optional and sign.rank != "warning":
                yield id, replace(sign, where=(*sign.where, "outside-a-warning"))
                yield id, replace(sign, rank="warning", where=(*sign.where, "in-a-warning"))
            else:
                yield id, sign
        # A general error is also logged where the run goes on, as for a stranger that was refused.
        yield id, Sign(tag(id), rank=entry.raised, until=() if entry.raised == "cause" else ("work",))
    yield from ((clue, sign) for clue, signs in CONTEXT.clues.items() for sign in signs)


def _index() -> dict[bytes, list[tuple[int, bytes]]]:
    """For the text that a message starts with: the number of each sign that it may be, and the pattern to try."""
    index = defaultdict(list)
    for number, (_, sign) in enumerate(SIGNS):
        for line in sign.says.splitlines():
            for start, pattern in spellings(line, sign.then):
                index[start].append((number, pattern))
    return index


CONTEXT = load("context.yaml", _Context)
SIGNS = list(_signs())
"""Each sign with its meaning: a finding's id, or a clue."""
_INDEX = _index()
_FINDER, _CANDIDATES = DoubleArrayAhoCorasick(list(_INDEX)), list(_INDEX.values())


@dataclass
class Seen:
    """A sign that a log showed, and where."""

    meaning: str
    sign: Sign
    first: int
    last: int
    lines: list[str]


class Sightings:
    """Where each sign was first and last seen. That is all a verdict needs, so the size of the log does not matter."""

    def __init__(self) -> None:
        self.end = 0
        self._seen: dict[int, Seen] = {}

    def read(self, passage: Passage) -> None:
        places = defaultdict(list)
        for start, _, found in _FINDER.find_overlapping(passage.flat):
            if start in passage.own:
                for number, pattern in _CANDIDATES[found]:
                    places[number].append((start, pattern))
        for number, candidates in places.items():
            meaning, sign = SIGNS[number]
            if last := _first_match(sign, passage, reversed(candidates)):
                if number not in self._seen:
                    first = _first_match(sign, passage, candidates) or last
                    lines = passage.quote(*first.span()) if meaning in CATALOGUE else []
                    self._seen[number] = Seen(meaning, sign, passage.offset + first.start(), 0, lines)
                self._seen[number].last = passage.offset + last.start()
        self.end = passage.offset + passage.own.stop

    def of(self, *meanings: str) -> list[Seen]:
        """What was seen with one of `meanings`, in the order of `SIGNS`."""
        return [seen for _, seen in sorted(self._seen.items()) if seen.meaning in meanings]

    def last(self, *meanings: str) -> int:
        """Where any of `meanings` was last seen, or -1."""
        return max((seen.last for seen in self.of(*meanings)), default=-1)


def _first_match(sign: Sign, passage: Passage, candidates: Iterable[tuple[int, bytes]]) -> re.Match[bytes] | None:
    settings = [CONTEXT.settings[each] if isinstance(each, str) else each for each in sign.where]
    for start, pattern in candidates:
        match = re.compile(pattern).match(passage.flat, start)
        if not match or not all(setting.holds(passage.flat, *match.span()) for setting in settings):
            continue
        first = passage.line_at(start)
        lines = (line[-2000:] for line in passage.lines[first : first + _MESSAGE_LINES] if line.strip())
        if sign.figures is None or sign.figures == memory.judge(*lines):
            return match
    return None
