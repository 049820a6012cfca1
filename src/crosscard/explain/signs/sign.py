"""How a message is described.

A sign starts with a phrase, written as its source prints it. `then` is a regular expression over the flat text that
follows (see `passages`): lower case, no quotes, and its own spaces are ignored. Every repeat in it must be bounded.
"""

import re
from collections.abc import Callable
from enum import Enum, auto

from crosscard.explain.passages import Passage, flatten

Setting = Callable[[Passage, re.Match[bytes]], bool]
"""Whether the text around a match is the one in which the message has its meaning."""


class Clue(Enum):
    """A message that is no finding by itself, and decides what others mean."""

    WORK = auto()
    """The cards have computed something."""
    PROGRESS = auto()
    """Something ended well, perhaps with no card's help."""
    LOADING = auto()
    """A server has begun to put a model on its cards, which may not hold it."""
    LOADED = auto()
    """A step that comes after the first allocations."""
    IDLE = auto()
    """What a process prints while it waits."""
    STALL = auto()
    ERROR = auto()
    SCRIPT_ERROR = auto()
    """An error that no missing card brings on."""
    INTEL = auto()
    ONECCL = auto()
    ONE_CARD = auto()
    SEVERAL_CARDS = auto()
    DISCRETE = auto()
    BATTLEMAGE = auto()
    FIXED_DRIVER = auto()
    XPU_OOM = auto()
    """torch's message. It stays a clue where its figures settle nothing."""
    BARE_OOM = auto()
    ZERO_FREE = auto()
    HOST_OOM = auto()
    XE_HOST_PAGES = auto()


class Sign:
    """A phrase in a log, and the finding or clue that it stands for."""

    def __init__(
        self,
        meaning: str | Clue,
        phrase: str,
        then: str = "",
        *,
        where: Setting | None = None,
        needs: Clue | None = None,
        warning: bool = False,
        aftermath: bool = False,
        cause: str | None = None,
        remedy: str | None = None,
    ) -> None:
        self.meaning = meaning
        """A finding's id, or a clue."""
        self.where = where
        self.needs = needs
        """A clue that must be somewhere in the log."""
        self.warning = warning
        """Whether runs can print this and go on unharmed."""
        self.aftermath = aftermath
        """Whether other faults bring this on, so that it counts only where the log shows none."""
        self.cause = cause
        self.remedy = remedy
        self.phrase = flatten(phrase)
        self.pattern = re.compile(re.escape(self.phrase) + f"(?:{then})".encode(), re.VERBOSE)


def preceded_by(pattern: str, within: int = 200) -> Setting:
    """The message comes straight after `pattern`."""
    return _search(f"(?:{pattern})$", within, 0)


def near(pattern: str, before: int = 3000, after: int = 0) -> Setting:
    """`pattern` is within so many bytes of the message. Distance, unlike adjacency, survives any prefix or suffix."""
    return _search(pattern, before, after)


def nearest(wanted: str, rather_than: str, before: int, after: int = 0, otherwise: bool = False) -> Setting:
    """Of two sets of words, the last one before the message is in `wanted`; or, with none there, the first after it."""
    words = {word.encode(): group is wanted for group in (wanted, rather_than) for word in group.split()}

    def setting(passage: Passage, match: re.Match[bytes]) -> bool:
        text = passage.before(match.start(), before)
        found = [(at + len(word), len(word), word) for word in words if (at := text.rfind(word)) >= 0]
        if not found:
            text = passage.flat[match.end() : match.end() + after]
            found = [(-at, len(word), word) for word in words if (at := text.find(word)) >= 0]
        return words[max(found)[2]] if found else otherwise

    return setting


def both(first: Setting, second: Setting) -> Setting:
    return lambda passage, match: first(passage, match) and second(passage, match)


def unless(setting: Setting) -> Setting:
    return lambda passage, match: not setting(passage, match)


def _search(pattern: str, before: int, after: int) -> Setting:
    search = re.compile(pattern.encode(), re.VERBOSE).search
    return lambda passage, match: bool(
        (before and search(passage.before(match.start(), before)))
        or (after and search(passage.flat, match.start(), match.end() + after))
    )
