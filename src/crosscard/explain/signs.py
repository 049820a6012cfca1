"""How the data files describe a message. The head of catalogue.yaml is the guide to writing one."""

import re
from collections.abc import Iterator
from importlib.resources import files
from itertools import product
from typing import Literal, TypeVar

import msgspec

from crosscard.explain.memory import Figures
from crosscard.explain.passages import squeeze

T = TypeVar("T")
Rank = Literal["cause", "general", "warning", "hang", "symptom", "relayed"]

_CHOICE = re.compile(r"\{([^{}]*)\}")
_WILDCARD = re.compile(rb"(\.\.\.|[*#])")
# Bounded, or a log that repeats the start of a message would take quadratic time.
_WILDCARDS = {b"...": rb".{0,160}?", b"*": rb"[\w+-]{0,60}?", b"#": rb"[\d.]{1,20}"}


class Setting(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The text around a message. Of `words` and `rivals`, the last before it decides, or else the first after it."""

    words: str = ""
    rivals: str = ""
    before: int = 3000
    after: int = 0
    otherwise: bool = False
    """The answer where neither is there."""

    def holds(self, flat: bytes, start: int, end: int) -> bool:
        words = dict.fromkeys(self.words.encode().split(), True) | dict.fromkeys(self.rivals.encode().split(), False)
        before, after = flat[max(0, start - self.before) : start], flat[end : end + self.after]
        found = [(at + len(word), len(word), word) for word in words if (at := before.rfind(word)) >= 0]
        found = found or [(-at, len(word), word) for word in words if (at := after.find(word)) >= 0]
        return words[max(found)[2]] if found else self.otherwise


class Sign(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Messages that mean one thing, under the same conditions."""

    says: str
    then: str = ""
    rank: Rank = "cause"
    where: tuple[str | Setting, ...] = ()
    figures: Figures | None = None
    needs: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    until: tuple[str, ...] = ()
    cause: str | None = None
    remedy: str | None = None


def spellings(line: str, then: str = "") -> Iterator[tuple[bytes, bytes]]:
    """For each way to spell a line of `says`: the flat text that it starts with, and a pattern for the whole."""
    choices = (part.split("|") if odd % 2 else [part] for odd, part in enumerate(_CHOICE.split(line)))
    for spelling in product(*choices):
        parts = _WILDCARD.split(squeeze("".join(spelling)))
        pattern = b"".join(_WILDCARDS.get(part) or re.escape(part) for part in parts)
        yield parts[0], pattern + b"(?:%s)" % "".join(then.split()).encode()


def load(name: str, kind: type[T]) -> T:
    """One of this package's data files."""
    return msgspec.yaml.decode(files("crosscard.explain").joinpath(name).read_bytes(), type=kind)
