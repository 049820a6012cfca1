"""Keeps secrets out of whatever is printed: plans, logs, errors and reports.

A secret is known by its value, where a command or the environment gave it a secret's name, and else by its shape.
"""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

HIDDEN = "***"
_SHORT = 8
"""A shorter value is hidden only where it stands alone, or `x` would blot out a letter of every line."""
_NESTING = 4

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|(api|access|admin|auth|private|licen[cs]e)[_-]?keys?$"
    r"|(^|[_.-])(token|auth|authorization)$",
    re.IGNORECASE,
)
_LIKELY_VARIABLE = re.compile(r"(^|_)(TOKEN|KEY|AUTH)(_|$)")
_OTHER_NAME = re.compile(  # where a secret is kept, or a token of a vocabulary
    r"[_.-](file|path|dir|sock|url|ids?)$"
    r"|(^|[_.-])(eos|bos|pad|unk|mask|sep|cls|stop|start|end|image|video|audio|per|next|decoded)[_-]token$",
    re.IGNORECASE,
)
_SETTING = re.compile(r"true|false|none|null|yes|no|on|off|auto|[0-9.]{0,3}|<.*>|\[.*\]|\$[({].*", re.IGNORECASE)
_PASSWORD = r"[^\s/:@\[]*:(?![0-9]{1,5}[/,?\"'])(?P<value>(?:(?!://)\S){1,256})@(?!sha256:)"
_SHAPES = (
    re.compile(f"://{_PASSWORD}"),
    re.compile(r"\b(?:[Bb]earer|Authorization: Basic) (?![a-z]{1,15}\b(?![-_.]\w))(?P<value>[\w.~+/=-]{6,})"),
    re.compile(r"\b(?P<value>(?:hf_|gh[pos]_|AKIA)[A-Za-z0-9]{16,}|(?:github_pat_|glpat-|sk-|xox[bp]-)[\w-]{20,})"),
)
_NAME = re.compile(r"(?<![\w.-])([\w.-]{3,80})(?:=|[\"']?: ?)\[?[\"']?")
_VALUE = re.compile(r"[^\s\"'&,;\\)\]}]+")
_WORD = re.compile(r"[^\W\d_]{1,15}|.{1,5}")


def is_secret(name: str, value: str) -> bool:
    """Whether a variable, a flag or a setting holds one."""
    if _OTHER_NAME.search(name) or _SETTING.fullmatch(value.strip()):
        return False
    return bool(_SECRET_NAME.search(name) or (len(value) >= _SHORT and _LIKELY_VARIABLE.search(name)))


def hide(text: str) -> str:
    """`text` without any secret that shows by its shape, or that this process's arguments or environment hold."""
    return Secrets.of(sys.argv, os.environ).hide(text)


def words_of(command: str) -> list[str]:
    try:
        return shlex.split(command.replace("\\\n", ""))
    except ValueError:  # an error will quote this command
        return [word.strip("'\"") for word in command.split()]


class Secrets:
    """Text that must not be shown."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self.values = frozenset(line.strip() for value in values for line in value.splitlines() if line.strip())
        # A server prints its arguments as Python or JSON would, and our errors quote commands for a shell.
        typed = {form for value in self.values for form in (value, value.replace("'", "'\"'\"'"))}
        self._forms = {
            form for each in typed for form in (each, repr(each)[1:-1], repr(f'"{each}')[2:-1], json.dumps(each)[1:-1])
        }
        patterns = (
            re.escape(form) if len(form) >= _SHORT else rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
            for form in sorted(self._forms, key=len, reverse=True)
        )
        self._pattern = re.compile("|".join(patterns)) if self._forms else None

    @classmethod
    def of(cls, words: Sequence[str], settings: Mapping[str, str], more: Iterable[str] = ()) -> "Secrets":
        """Those in a command's `words`, in commands that these quote, and in `settings`, such as an environment."""
        named = (value for name, value in settings.items() if is_secret(name, value))
        return cls([*_in_words(words, _NESTING), *named, *more])

    def hide(self, text: str) -> str:
        text = self._pattern.sub(HIDDEN, text) if self._pattern else text
        for start, end in sorted(_spans(text), reverse=True):
            text = text[:start] + HIDDEN + text[end:]
        return text

    def hide_in(self, data: Any) -> Any:
        """A copy of `data`, which is to become JSON, with each of its texts hidden."""
        if isinstance(data, dict):
            return {key: self.hide_in(value) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return list(map(self.hide_in, data))
        return self.hide(data) if isinstance(data, str) else data

    def cut(self, text: str) -> tuple[str, str]:
        """`text`, apart from an end that may be the start of a secret, and that end."""
        starts = (size for form in self._forms for size in range(1, len(form)) if text.endswith(form[:size]))
        at = len(text) - max(starts, default=0)
        return text[:at], text[at:]


def _spans(text: str) -> list[tuple[int, int]]:
    """Where `text` shows a secret by its shape. No two overlap."""
    found = [match.span("value") for shape in _SHAPES for match in shape.finditer(text)]
    for name in _NAME.finditer(text):
        # A model's output and its log-probabilities are full of `token: word`.
        value = _SECRET_NAME.search(name[1]) and _VALUE.match(text, name.end())
        if value and is_secret(name[1], value[0]) and not _WORD.fullmatch(value[0]):
            found.append(value.span())
    spans: list[tuple[int, int]] = []
    for start, end in sorted(found):
        if spans and start <= spans[-1][1]:
            start, earlier = spans.pop()
            end = max(end, earlier)
        spans.append((start, end))
    return spans


def _in_words(words: Sequence[str], depth: int) -> Iterator[str]:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if not equals and name.startswith("--") and not following.startswith("--"):
            value = following
        if len(name.split()) == 1 and is_secret(name, value):
            yield value
        if depth and len(word.split()) > 1:
            yield from _in_words(words_of(word), depth - 1)
        elif depth and equals:  # as in --env=NAME=VALUE
            yield from _in_words([value], depth - 1)
        elif url := re.match(_PASSWORD, word.partition("://")[2] or word):  # whose scheme may be left out
            yield url["value"]
        yield from (value for name, value in re.findall(r'"([\w.-]+)": ?"([^"]+)"', word) if is_secret(name, value))
