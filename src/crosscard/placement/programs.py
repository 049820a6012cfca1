"""Finds a mistyped program, script or module now, and not after the server has spent minutes loading."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from crosscard.errors import UsageError
from crosscard.placement.vllm_command import is_python
from crosscard.placement.vllm_install import RUNNERS, TRANSPARENT

# Words that lead to a script on this host and in this folder. Behind any other, such as docker, we cannot tell.
_LEADING = {*RUNNERS, *TRANSPARENT, "run", "sh", "bash", "torchrun", "accelerate", "launch", "deepspeed"}
_LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch")
_ELSEWHERE = ("-c", "-lc", "-C", "--directory", "--cwd", "--no-python", "--no_python")
_HAS_MODULE = "import importlib.util, sys; sys.exit(0 if importlib.util.find_spec(sys.argv[1]) else 44)"
_QUERY_SECONDS = 10


def require_program(name: str, argv: Sequence[str], environ: Mapping[str, str]) -> None:
    path = environ.get("PATH", os.defpath)
    if shutil.which(argv[0], path=path) is None:
        raise UsageError(
            f"Cannot start {name}: {argv[0]!r} is not an executable file, here or on PATH. Activate its "
            "environment or give its full path; for a script, put its interpreter first."
        )
    script = _script(argv)
    if script and not os.path.exists(script) and not shutil.which(script, path=path):
        raise UsageError(f"Cannot start {name}: there is no {script!r} in {os.getcwd()}. Check the script's path.")
    if is_python(argv[0]) and len(argv) > 2 and argv[1] == "-m":
        package = argv[2].partition(".")[0]  # looking further would import it
        with suppress(OSError, subprocess.TimeoutExpired):
            query = [argv[0], "-c", _HAS_MODULE, package]
            if (
                subprocess.run(query, env=environ, input=b"", capture_output=True, timeout=_QUERY_SECONDS).returncode
                == 44
            ):
                raise UsageError(
                    f"Cannot start {name}: {argv[0]} finds no module {package!r}. Check its name, and that it is "
                    f"installed there or lies in {os.getcwd()}."
                )


def _script(argv: Sequence[str]) -> str | None:
    """The script that an interpreter or a launcher is to run, where the command leaves no doubt."""
    for before, word in zip(["", *argv], argv, strict=False):
        if word.partition("=")[0] in _ELSEWHERE or (before in ("-m", "--module") and word not in _LAUNCHER_MODULES):
            return None
        if word.startswith("-"):
            continue
        if before and word.endswith((".py", ".sh")) and "://" not in word:
            return word
        is_value = before.startswith("-") or word[:1].isdecimal()
        if not (is_value or is_python(word) or os.path.basename(word) in _LEADING):
            return word if is_python(before) else None
    return None
