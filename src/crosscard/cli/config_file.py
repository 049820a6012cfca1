"""Reads a YAML file of options as the arguments that it stands for."""

import os
import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

import typer
import yaml

from crosscard.errors import UsageError

_MAX_BYTES = 1 << 20
_NULL = "tag:yaml.org,2002:null"
_QUOTE = "Indent with spaces, and write a command that holds `: ` on lines of its own, under `>-`."


def arguments_in(ctx: Any, path: str, options: Mapping[str, Any]) -> dict[str, list[str]]:
    """Each option's arguments. `options` are the command's, by their long names with no dashes in front.

    Values stay as they were typed, for the option itself to read: to YAML, `010` is 8 and `1:30` is 90.
    """
    found: dict[str, list[str]] = {}
    lines: dict[str, int] = {}
    for key, value in _entries(path):
        line, typed = key.start_mark.line + 1, str(key.value)[:80]
        name, where = typed.strip().lower().replace("_", "-").removeprefix("--"), f"{path}, line {line}"
        if name not in options:
            [nearest] = get_close_matches(name, options, n=1, cutoff=0)
            raise UsageError(f"{where}: {typed!r} is not an option. The nearest is {nearest!r}.")
        if lines.setdefault(name, line) != line or name in found:
            advice = "Give one list" if options[name].multiple else "Give it once"
            raise UsageError(f"{where}: {name} is also on line {lines[name]}, and would replace that. {advice}.")
        repeats = value.value if options[name].multiple and isinstance(value, yaml.SequenceNode) else [value]
        found[name] = [argument for node in repeats if (argument := _argument(ctx, path, name, options[name], node))]
    return found


def _entries(path: str) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise UsageError(f"--config {path} is over {_MAX_BYTES >> 20} MiB. Is it the right file?")
        documents = [each for each in yaml.compose_all(data, yaml.SafeLoader) if each.tag != _NULL]
    except OSError as error:
        raise UsageError(f"Cannot read --config {path}: {error.strerror}. Check the path.") from None
    except yaml.MarkedYAMLError as error:  # whose whole text quotes the file, and so perhaps a secret
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        pasted = "\N{NO-BREAK SPACE}" in (getattr(error.problem_mark, "buffer", None) or "")
        advice = "The file holds no-break spaces, as a web page does. Retype them." if pasted else _QUOTE
        raise UsageError(f"{path}, line {line}: this is not valid YAML ({error.problem}). {advice}") from None
    except yaml.reader.ReaderError as error:
        raise UsageError(
            f"{path} is not text at position {error.position} ({error.reason}). Save it as UTF-8."
        ) from None
    for document in documents:
        if not isinstance(document, yaml.MappingNode):
            line = document.start_mark.line + 1
            raise UsageError(f"{path}, line {line}: expected options, one a line, such as `trainer: python train.py`.")
        yield from document.value


def _argument(ctx: Any, path: str, name: str, option: Any, node: yaml.Node) -> str | None:
    where = f"{path}, line {node.start_mark.line + 1}"
    if node.tag == _NULL:
        return None
    parts = node.value if option.metavar == "CARDS" and isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(part, yaml.ScalarNode) for part in parts):
        advice = _QUOTE if option.metavar == "COMMAND" else "Give it as you would after the flag."
        raise UsageError(f"{where}: {name} takes one value, and this is a {node.id}. {advice}")
    text = ",".join(part.value for part in parts).strip()
    if node.end_mark.line > node.start_mark.line:  # YAML has joined the lines, and left a shell's backslashes
        text = re.sub(r"(?<=\s)\\ ", "", text)
    try:
        value = option.process_value(ctx, [text] if option.multiple else text)
    except typer.BadParameter as error:
        raise UsageError(f"{where}: {name} is {text!r}. {error.message.rstrip('.')}.") from None
    if option.is_flag:
        return f"--{name}" if value else None
    return f"--{name}={text}"
