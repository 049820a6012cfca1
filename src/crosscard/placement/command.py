"""Reads a command as people type it. No shell ever sees it."""

import os
import re
import shlex

import msgspec

from crosscard.errors import UsageError

# One word with its quotes still on, which is what tells `>` from `'>'`.
_TYPED_WORD = re.compile(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'"\\])+""", re.DOTALL)
_CONTINUATION = re.compile(r"""\\\r?\n|('[^']*'|"(?:\\.|[^"\\])*"|\\.)""", re.DOTALL)
_OPERATOR = re.compile(r"&&?|\|[|&]?|[0-9&]?>.*|<|[^'\"\\]*;")
_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)
_HOME = re.compile(r"([A-Za-z_][A-Za-z0-9_]*=)?~(/|$)")


class Command(msgspec.Struct, frozen=True):
    """A program's arguments, and the variables typed in front of it (None removes one)."""

    argv: tuple[str, ...]
    env: dict[str, str | None] = {}


def parse_command(text: str) -> Command:
    """Split `text` by the shell's quoting rules, taking `VAR=1`, `env` and `~` as a shell would."""
    words = _words(text)
    env: dict[str, str | None] = {}
    while words:
        if assignment := _ASSIGNMENT.fullmatch(words[0]):
            env[assignment[1]] = assignment[2]
            del words[0]
        elif os.path.basename(words[0]) == "env":
            del words[0]
            env.update(dict.fromkeys(_take_unset_names(words)))
        else:
            return Command(tuple(words), env)
    raise UsageError(f"The command {text!r} names no program. Give one, such as 'python train.py'.")


def _words(text: str) -> list[str]:
    text = _CONTINUATION.sub(lambda match: match[1] or "", text)
    try:
        shlex.split(text)
    except ValueError as error:
        raise UsageError(f"Cannot read the command {text!r}: {str(error).lower()}. Check its quotes.") from None
    words = []
    for typed in _TYPED_WORD.findall(text):
        if _OPERATOR.fullmatch(typed):
            raise UsageError(
                f"The command {text!r} holds {typed!r}, which needs a shell, and crosscard uses none. "
                "Put the steps in a script and run that, or quote the word to pass it as text."
            )
        word = shlex.split(typed)[0]
        words.append(word.replace("~", os.path.expanduser("~"), 1) if _HOME.match(typed) else word)
    return words


def _take_unset_names(words: list[str]) -> list[str]:
    """Remove the options of `env` from the head of `words`, and return the variables that they unset."""
    names = []
    while words and words[0].startswith("-"):
        option = words.pop(0)
        if option == "--":
            break
        if option in ("-u", "--unset") and words:
            names.append(words.pop(0))
        elif joined := re.fullmatch(r"(?:-u|--unset=)(.+)", option):
            names.append(joined[1])
        else:
            raise UsageError(
                f"'env {option}' is not supported, as it could undo the placement. Use only 'env -u NAME' and "
                "'env NAME=VALUE'."
            )
    return names
