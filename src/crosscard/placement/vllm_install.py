"""Finds out which vLLM a server command will run, since that may be in another environment."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from typing import TypeVar

import msgspec

from crosscard.placement.intel_builds import NEEDS
from crosscard.placement.vllm_command import is_python

T = TypeVar("T")

_QUERY_SECONDS = 60
RUNNERS = ("uv", "conda", "mamba", "micromamba", "poetry", "pdm", "pixi", "pipenv", "hatch")
# Prefixes that leave PATH as it is. Behind any other, such as docker or ssh, the program is not ours to find.
TRANSPARENT = ("nice", "ionice", "numactl", "taskset", "stdbuf", "nohup", "timeout", "time")
# Imports nothing of vLLM's, which takes seconds and touches the cards.
_QUERY = r"""
import importlib.metadata as metadata, importlib.util, ast, json, pathlib, re
folder = pathlib.Path(importlib.util.find_spec("vllm").submodule_search_locations[0])
nodes = [node for path in folder.glob("config/weight_transfer.py") for node in ast.walk(ast.parse(path.read_bytes()))]
fields = {ast.unparse(node.target): ast.unparse(node.annotation) for node in nodes if isinstance(node, ast.AnnAssign)}
entries = [entry for dist in metadata.distributions() for entry in dist.entry_points]
def has(file, mark):
    return any(re.search(mark, path.read_text("utf-8", "replace")) for path in folder.glob(file))
print(json.dumps({
    "version": metadata.version("vllm"),
    "has_transfer_api": bool(re.search(r"\b(str|crosscard)\b", fields.get("backend", ""))),
    "has_plugin": any((entry.group, entry.name) == ("vllm.general_plugins", "crosscard") for entry in entries),
    "needs": [name for name, (file, mark) in marks.items() if has(file, mark)],
}))
"""


class VllmInstall(msgspec.Struct, frozen=True):
    """`has_transfer_api`: it takes a plugin's weight-transfer backend. 0.21 has the flag, but only for its own two.

    `needs` names the rows of `intel_builds.NEEDS` whose code it has.
    """

    version: str
    has_transfer_api: bool
    has_plugin: bool
    needs: tuple[str, ...] = ()

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in re.findall(r"[0-9]+", self.version)[:2])


def find_vllm(argv: Sequence[str], program: int, environ: Mapping[str, str], use_runner: bool) -> VllmInstall | None:
    """Ask the interpreter behind `argv[program]`, or return None when it cannot be found or has no vLLM."""
    marks = {name: (need.file, need.mark) for name, need in NEEDS.items()}
    return ask_interpreter(argv, program, environ, use_runner, f"marks = {marks!r}{_QUERY}", VllmInstall)


def ask_interpreter(
    argv: Sequence[str], program: int, environ: Mapping[str, str], use_runner: bool, query: str, kind: type[T]
) -> T | None:
    """What the code `query` prints, as JSON, in the interpreter behind `argv[program]`.

    A runner such as `uv run` may install packages, so it is called only when `use_runner`.
    """
    prefix, name = argv[:program], argv[program]
    python: list[str] | None = None
    if not prefix or os.path.basename(prefix[0]) in TRANSPARENT:
        python = find_interpreter(name, environ)
    elif use_runner and os.path.basename(prefix[0]) in RUNNERS and "run" in prefix:
        python = [*prefix, name if is_python(name) else "python"]
    if python is None:
        return None
    try:
        answer = subprocess.run(
            [*python, "-c", query], env=environ, stdin=subprocess.DEVNULL, capture_output=True, timeout=_QUERY_SECONDS
        )
        return msgspec.json.decode(answer.stdout.strip().rpartition(b"\n")[2], type=kind)
    except (OSError, subprocess.TimeoutExpired, msgspec.MsgspecError):
        return None


def find_interpreter(program: str, environ: Mapping[str, str]) -> list[str] | None:
    """The command that starts the Python which `program` is, or runs under."""
    path = shutil.which(program, path=environ.get("PATH", os.defpath))
    if path is None:
        return None
    if is_python(path):
        return [path]
    try:
        with open(path, "rb") as script:
            first_line = os.fsdecode(script.readline(4096))
    except OSError:
        return None
    words = first_line[2:].split() if first_line.startswith("#!") else []
    if any(map(is_python, words)):
        return words
    # pyenv's shims, and pip's scripts under a long path, are shell scripts that lie beside their interpreter.
    sibling = shutil.which("python3", path=os.path.dirname(path))
    return [sibling] if sibling else None
