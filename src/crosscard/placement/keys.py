"""Servers' API keys: where a command holds them, and what else of a command is secret."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from crosscard.errors import UsageError
from crosscard.placement.vllm_command import load_config
from crosscard.redaction import Secrets, is_secret, words_of

VLLM_KEY, SGLANG_KEY, SGLANG_ADMIN_KEY = "VLLM_API_KEY", "SGLANG_API_KEY", "SGLANG_ADMIN_API_KEY"
VARIABLES = (VLLM_KEY, SGLANG_KEY, SGLANG_ADMIN_KEY)
FLAG, ADMIN_FLAG = "api-key", "admin-api-key"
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
            yield from keys_in(words_of(word), depth - 1).items()
        elif depth and value:  # as in --env=NAME=KEY
            yield from keys_in([value], depth - 1).items()


def _in_config(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    return ((flag, values) for name, values in _settings(words) if (flag := _key_flag(name)))


def _settings(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    for flag, path in itertools.pairwise(words):
        if flag == "--config" and os.path.isfile(path := os.path.expanduser(path)):
            with suppress(UsageError):  # whoever needs the file refuses it
                for name, value in load_config(path).items():
                    if value is not None:
                        yield name, [str(each) for each in (value if isinstance(value, list) else [value])]


def _key_flag(name: str) -> str | None:
    """argparse takes any prefix of a flag, and vLLM takes underscores."""
    name = name.replace("_", "-")
    return next((flag for flag in (FLAG, ADMIN_FLAG) if len(name) >= 3 and flag.startswith(name)), None)


def secrets_of(commands: Sequence[str], environ: Mapping[str, str], more: Iterable[str] = ()) -> Secrets:
    """Besides what any command shows, a server's several or abbreviated keys, and what its `--config` file holds."""
    found = list(more)
    for words in map(words_of, commands):
        found += itertools.chain(*keys_in(words).values())
        found += (each for name, values in _settings(words) for each in values if is_secret(name, each))
    return Secrets.of(commands, environ, found)
