"""A program that follows the manual of a release keeps working."""

import ast
import inspect
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

import pytest
import typer

import crosscard
from crosscard.cli import app
from crosscard.explain.catalogue import CATALOGUE
from tests.integrations.rows import every_patch

PACKAGE = Path(crosscard.__file__).parent
ROOT = Path(__file__).parents[2]
LINES = Path(__file__).with_name("documented-names.txt").read_text().splitlines()[1:]


@cache
def words():
    """Every identifier and string in the source, docstrings apart."""
    found = set()
    for path in PACKAGE.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                found |= {str(node.value), *re.findall(r"[\w-]+", str(node.value))}
            found |= {getattr(node, field) for field in ("id", "attr", "arg") if hasattr(node, field)}
    return found


def has_member(place):
    owner, _, name = place.rpartition(".")
    kinds = resolve_name(owner).__mro__[:-1]
    assigned = re.compile(rf"\bself\.{name}(: .*)? = ")
    ours = [kind for kind in kinds if kind.__module__.startswith("crosscard")]
    return any(name in {*vars(kind), *inspect.get_annotations(kind)} for kind in kinds) or any(
        assigned.search(inspect.getsource(kind)) for kind in ours
    )


def takes_argument(place):
    if place.startswith("verl:"):
        return place.rpartition(".")[2] in words()
    function, name = place.removesuffix(")").split("(")
    return name in inspect.signature(resolve_name(function)).parameters


def has_flag(place):
    *program, flag = place.split()
    if program[0].startswith("examples/"):
        return f'"{flag}"' in (ROOT / program[0]).read_text()
    command = typer.main.get_command(app)
    command = command.commands[program[1]] if program[1:] else command
    if not flag.startswith("--"):
        return any(each.param_type_name == "argument" for each in command.params)
    return flag == "--help" or any(flag in [*each.opts, *each.secondary_opts] for each in command.params)


def ends_in_a_word(place):
    """A value, a key or a variable is only a string here. The tests of its feature show that it acts."""
    last = re.findall(r"[\w-]+", place.replace("NAME", "").replace("[*]", ""))[-1]
    return (
        last in words() or last.removesuffix("-1") in words() or f"\n{last} = " in (ROOT / "pyproject.toml").read_text()
    )


CHECKS = {
    "name": resolve_name,
    "member": has_member,
    "arg": takes_argument,
    "command": lambda place: place.split()[1] in typer.main.get_command(app).commands,
    "flag": has_flag,
    "finding": lambda name: name in CATALOGUE,
    "patch": lambda name: name in every_patch(),
} | dict.fromkeys(("value", "metric", "json", "env"), ends_in_a_word)


def missing(lines):
    # The routes are the servers' own, and their tests call them. TMPDIR is read by `tempfile`.
    pairs = [line.split(" ", 1) for line in lines if not line.startswith(("route ", "env TMPDIR"))]
    return [place for kind, place in pairs if not CHECKS[kind](place)]


def needs_vllm(line):
    return "crosscard.integrations.vllm." in line or "crosscard.integrations.peft." in line


def test_every_documented_name_is_there():
    assert missing(line for line in LINES if not needs_vllm(line)) == []


@pytest.mark.vllm
def test_those_that_import_vllm_or_peft_are_there():
    assert find_spec("vllm") and missing(filter(needs_vllm, LINES)) == []


def test_a_name_that_is_gone_would_be_seen():
    gone = [
        "member crosscard.Sender.gone",
        "arg crosscard.Sender(gone)",
        "flag crosscard run --gone",
        "env CROSSCARD_GONE",
        "json status.no_such_key",
        "finding gone",
        "patch gone",
    ]
    assert len(missing(gone)) == len(gone)
