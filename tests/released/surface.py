"""What a release offers to programs. At a release, `python -m tests.released.surface > tests/released/VERSION.json`.

Run it in the environment without vLLM and TRL: that is how it learns which modules need them.
"""

import __future__

import ast
import inspect
import json
import pkgutil
import re
from importlib import import_module
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

import typer

import crosscard
from crosscard.cli import app

PACKAGE = Path(crosscard.__file__).parent
DOCUMENTED = [
    "crosscard.integrations.ray:Endpoint",
    "crosscard.integrations.vllm:register",
    "crosscard.integrations.vllm.extension:WorkerExtension",
    "crosscard.sync.route:Route",
    "crosscard.sync.target:Target",
]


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
    """Each as its name, its kind, and its default if it has one."""
    return [
        " ".join([each.name, each.kind.name, *([] if each.default is each.empty else [repr(each.default)])])
        for each in inspect.signature(function).parameters.values()
    ]


def resolve(place):
    """A class that lives beside vLLM's imports is built from its own source alone."""
    module, _, name = place.partition(":")
    if not missing_dependency(module):
        return pkgutil.resolve_name(place)
    tree, names = ast.parse(Path(find_spec(module).origin).read_text()), {"__name__": module}
    tree.body = [node for node in tree.body if getattr(node, "name", None) == name]
    exec(compile(tree, module, "exec", __future__.annotations.compiler_flag), names)
    return names[name]


def signatures(place):
    """Those of a function, or of a class and its public members. None for a member that is not called."""
    value = resolve(place)
    if not inspect.isclass(value):
        return {place: parameters(value)}
    own = [kind for kind in value.__mro__ if kind.__module__.startswith("crosscard")]
    names = {name for kind in own for name in vars(kind) if name[0] != "_" or name in ("__enter__", "__exit__")}
    found = {place: None if issubclass(value, BaseException) else parameters(value)}
    for name in sorted(names):
        member = getattr(value, name)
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


if __name__ == "__main__":
    places = [*(f"crosscard:{name}" for name in crosscard.__all__), *DOCUMENTED]
    surface = {
        "modules": modules(),
        "needs": {name: need for name, names in modules().items() if names and (need := missing_dependency(name))},
        "signatures": {name: found for place in places for name, found in signatures(place).items()},
        "commands": commands(),
        "variables": variables(),
        "entry_points": entry_points(),
    }
    print(json.dumps(surface, indent=1))
