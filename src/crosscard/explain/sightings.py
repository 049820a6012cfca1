"""Notes where each sign stands in a log."""

import re
from dataclasses import dataclass
from itertools import islice

from crosscard.explain import memory
from crosscard.explain.passages import Passage
from crosscard.explain.phrases import Phrases
from crosscard.explain.signs import SIGNS, Clue, Sign
from crosscard.explain.signs.sign import nearest

# Libraries try these things, catch the error and quote it in a warning.
_OPTIONAL = ("runtime-lib-clash", "triton-toolchain", "no-xpu-backend", "no-fp64", "igpu-selected")
_IN_WARNING = nearest("warning [info] willbedense", "traceback .py,line ccl_error", 500)
_QUOTED_CLUES = (Clue.XPU_OOM, Clue.BARE_OOM, Clue.ZERO_FREE, Clue.HOST_OOM, Clue.XE_HOST_PAGES)
_MESSAGE_LINES = 24
_PHRASES = Phrases(sign.phrase for sign in SIGNS)


@dataclass
class Seen:
    """A sign that a log showed, and where."""

    sign: Sign
    meaning: str | Clue
    warning: bool
    first: int
    last: int
    lines: tuple[str, ...]


class Record:
    """Where each sign was first and last seen. That is all a verdict needs, so the size of the log does not matter."""

    def __init__(self) -> None:
        self.end = 0
        self._seen: dict[tuple[Sign, str | Clue, bool], Seen] = {}

    def read(self, passage: Passage) -> None:
        starts = _PHRASES.find(passage.flat)
        for sign in SIGNS:
            if sign.phrase in starts:
                for match in _matches(sign, passage, starts[sign.phrase]):
                    self._note(sign, passage, match)
        self.end = passage.offset + passage.size

    def all(self, *meanings: str | Clue) -> list[Seen]:
        """What was seen with one of `meanings`, in the order of `SIGNS`."""
        matching = (seen for seen in self._seen.values() if seen.meaning in meanings)
        return sorted(matching, key=lambda seen: SIGNS.index(seen.sign))

    def named(self) -> list[Seen]:
        """What was seen that names a finding, and has the clue that it needs."""
        ids = {seen.meaning for seen in self._seen.values() if isinstance(seen.meaning, str)}
        return [seen for seen in self.all(*ids) if seen.sign.needs is None or self.all(seen.sign.needs)]

    def last(self, *meanings: str | Clue) -> int:
        """Where any of `meanings` was last seen, or -1."""
        return max((seen.last for seen in self._seen.values() if seen.meaning in meanings), default=-1)

    def _note(self, sign: Sign, passage: Passage, match: re.Match[bytes]) -> None:
        meaning, end = sign.meaning, match.end()
        if meaning is Clue.XPU_OOM:
            first = passage.line_at(match.start())
            lines = [line[-2000:] for line in passage.lines[first : first + _MESSAGE_LINES] if line.strip()]
            meaning = memory.judge_lines(lines) or memory.judge(match[0]) or meaning
            # The match runs on past a message that lacks its closing words.
            end = match.start() + max(match[0].rfind(b"pytorch"), match[0].rfind(b"isfree"), len(sign.phrase))
        warning = sign.warning or (meaning in _OPTIONAL and _IN_WARNING(passage, match))
        position = passage.offset + match.start()
        if seen := self._seen.get((sign, meaning, warning)):
            seen.last = position
        else:
            quoted = passage.quote(match.start(), end) if isinstance(meaning, str) or meaning in _QUOTED_CLUES else ()
            self._seen[sign, meaning, warning] = Seen(sign, meaning, warning, position, position, quoted)


def _matches(sign: Sign, passage: Passage, start: int) -> list[re.Match[bytes]]:
    """The matches that start in the block, in their setting. Where all mean the same, only the first and the last."""

    def in_setting(match: re.Match[bytes]) -> bool:
        return match.start() < passage.size and (sign.where is None or sign.where(passage, match))

    matches = list(sign.pattern.finditer(passage.flat, start))
    if sign.meaning is Clue.XPU_OOM or sign.meaning in _OPTIONAL:
        return list(filter(in_setting, matches))
    first = list(islice(filter(in_setting, matches), 1))
    return first and [*first, next(filter(in_setting, reversed(matches)))]
