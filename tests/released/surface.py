"""What a release offers to programs. At a release, `python -m tests.released.surface tests/released/VERSION.json`.

Run it first in the environment without vLLM and TRL, to learn which modules need them, and then in the one with both.
"""

import ast
import contextlib
import inspect
import json
import pkgutil
import re
import sys
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path

import typer

import crosscard
from crosscard.cli import app

PACKAGE = Path(crosscard.__file__).parent
PROTOCOLS = ("__enter__", "__exit__", "__call__", "__iter__", "__len__")


def defined_names(path):
    names = []
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign) or (isinstance(node, ast.AnnAssign) and node.value):
            leaves = [leaf for target in getattr(node, "targets", None) or [node.target] for leaf in ast.walk(target)]
            names += [leaf.id for leaf in leaves if isinstance(leaf, ast.Name) and isinstance(leaf.ctx, ast.Store)]
            if names[-1:] == ["__all__"]:
                names += ast.literal_eval(node.value)
    return sorted({name for name in names if not name.startswith("_")})


def modules():
    found = {}
    for path in sorted(PACKAGE.rglob("*.py")):
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        if "._released" not in name:
            found[name] = defined_names(path)
    return found


def missing_dependency(module):
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        return error.name.partition(".")[0]
    return None


def parameters(function):
    """Each as its name, its kind, and its default if it has one. None if Python cannot tell."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        return None
    return [
        f"{each.name} {each.kind.name}" + f" {_default(each.default)}" * (each.default is not each.empty)
        for each in signature.parameters.values()
    ]


def _default(value):
    """In words that are the same in every process and environment."""
    return re.sub(r" at 0x\w+", "", repr(value)).replace(repr(sys.executable), "sys.executable")


def members(kind):
    """The public methods and attributes of a class, with those that only its instances have."""
    names = set()
    for base in kind.__mro__:
        if base.__module__.startswith("crosscard"):
            names |= {*vars(base), *inspect.get_annotations(base)}
            with contextlib.suppress(OSError):
                names |= set(re.findall(r"self\.(\w+)(?=(?::[^=\n]+|, [\w., ]+)? = )", inspect.getsource(base)))
    return sorted(name for name in names if name[0] != "_" or name in PROTOCOLS)


def signatures(place):
    """Those of a function, or of a class and its members. None for a member that is not called."""
    value = pkgutil.resolve_name(place)
    if not callable(value) or not str(getattr(value, "__module__", "")).startswith("crosscard"):
        return {}
    found = {place: parameters(value)}
    for name in members(value) if inspect.isclass(value) else ():
        member = getattr(value, name, None)
        found[f"{place}.{name}"] = parameters(member) if inspect.isroutine(member) else None
    return found


def commands():
    return {
        name: [
            flag
            for each in command.params
            for flag in ([*each.opts, *each.secondary_opts] if each.param_type_name == "option" else ["ARGUMENT"])
        ]
        for name, command in typer.main.get_command(app).commands.items()
    }


def variables():
    """Those that the code names in a string of their own, as it does to read or set one. Messages do not count."""
    nodes = (node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return sorted(text for text in texts if re.fullmatch(r"CROSSCARD_[A-Z_]+", text))


def entry_points():
    return sorted(f"{point.group} {point.name} {point.value}" for point in distribution("crosscard").entry_points)


def write(path, surface):
    """One line for each name, so that two releases can be compared by eye."""

    def section(value):
        if isinstance(value, list):
            return json.dumps(value)
        return "{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(each)}" for key, each in value.items()) + "\n}"

    path.write_text("{" + ",\n".join(f'"{name}": {section(value)}' for name, value in surface.items()) + "}\n")


if __name__ == "__main__":
    path, offered = Path(sys.argv[1]), modules()
    needs = {name: need for name, names in offered.items() if names and (need := missing_dependency(name))}
    surface = {
        "modules": offered,
        "needs": needs,
        "signatures": {},
        "commands": commands(),
        "variables": variables(),
        "entry_points": entry_points(),
    }
    if path.exists():
        surface = json.loads(path.read_text())
    for module in sorted(offered.keys() - needs.keys()):
        for name in offered[module]:
            surface["signatures"] |= signatures(f"{module}:{name}")
    write(path, surface)
