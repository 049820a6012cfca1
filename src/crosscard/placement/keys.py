"""Servers' API keys: where a command holds them, how the trainer gets them, and how they are kept out of sight."""

import itertools
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from crosscard.errors import UsageError
from crosscard.placement.vllm_command import load_config

VLLM_KEY, SGLANG_KEY, SGLANG_ADMIN_KEY = "VLLM_API_KEY", "SGLANG_API_KEY", "SGLANG_ADMIN_API_KEY"
VARIABLES = (VLLM_KEY, SGLANG_KEY, SGLANG_ADMIN_KEY)
FLAG, ADMIN_FLAG = "api-key", "admin-api-key"
HIDDEN = "***"
_SHORT = 8
"""A shorter key is hidden only where it stands alone, or `x` would blot out a letter of every line."""
_NESTING = 3


def keys_in(words: Sequence[str], depth: int = _NESTING) -> dict[str, list[str]]:
    """The keys in a command, by flag or variable, with those that a server would take first.

    It looks into a `--config` file and into quoted commands, as of `bash -c`.
    """
    found: dict[str, list[str]] = {}
    for name, values in (*_in_config(words), *_in_words(words, depth)):
        found[name] = [*filter(None, values), *found.get(name, ())]
    return found


def _in_words(words: Sequence[str], depth: int) -> Iterator[tuple[str, list[str]]]:
    for at, word in enumerate(words):
        name, equals, value = word.partition("=")
        if name.startswith("--") and (flag := _key_flag(name[2:])):
            first = [
                each for each in words[at + 1 : at + 2] if not each.startswith("--")
            ]  # a key may start with a dash
            rest = itertools.takewhile(lambda each: not each.startswith("-"), words[at + 2 :] if first else ())
            yield flag, [value] if equals else [*first, *rest]
        elif name in VARIABLES and equals and len(value.split()) < 2:
            yield name, [value]
        elif depth and len(word.split()) > 1:
            yield from keys_in(_split(word), depth - 1).items()
        elif depth and value:  # as in --env=NAME=KEY
            yield from keys_in([value], depth - 1).items()


def _in_config(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    for flag, path in itertools.pairwise(words):
        if flag == "--config" and os.path.isfile(path := os.path.expanduser(path)):
            with suppress(UsageError):  # whoever needs the file refuses it
                for name, value in load_config(path).items():
                    if value is not None and (found := _key_flag(name)):
                        yield found, [str(each) for each in (value if isinstance(value, list) else [value])]


def _key_flag(name: str) -> str | None:
    """argparse takes any prefix of a flag, and vLLM takes underscores."""
    name = name.replace("_", "-")
    return next((flag for flag in (FLAG, ADMIN_FLAG) if len(name) >= 3 and flag.startswith(name)), None)


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text.replace("\\\n", ""))
    except ValueError:  # an error will quote this command
        return [word.strip("'\"") for word in text.split()]


class Secrets:
    """Text that must not be shown."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self.keys = frozenset(filter(str.strip, keys))
        # A server prints its arguments as Python or JSON would, and our errors quote commands for a shell.
        typed = {form for key in self.keys for form in (key, key.replace("'", "'\"'\"'"))}
        forms = {each for key in typed for each in (key, repr(key)[1:-1], repr(f'"{key}')[2:-1], json.dumps(key)[1:-1])}
        self._forms = forms
        patterns = (
            re.escape(form) if len(form) >= _SHORT else rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
            for form in sorted(forms, key=len, reverse=True)
        )
        self._pattern = re.compile("|".join(patterns)) if forms else None

    @classmethod
    def of(cls, commands: Iterable[str], environ: Mapping[str, str]) -> "Secrets":
        """The keys in `commands`, as they were typed, and in the environment."""
        typed = (key for command in commands for keys in keys_in(_split(command)).values() for key in keys)
        return cls([*typed, *(environ.get(variable, "") for variable in VARIABLES)])

    def cut(self, text: str) -> tuple[str, str]:
        """`text`, apart from an end that may be the start of a key, and that end."""
        starts = (size for form in self._forms for size in range(1, len(form)) if text.endswith(form[:size]))
        at = len(text) - max(starts, default=0)
        return text[:at], text[at:]

    def hide(self, text: str) -> str:
        return self._pattern.sub(HIDDEN, text) if self._pattern else text
