"""The child's half of `child.py`. Run as a script, by an interpreter that need not have crosscard installed."""

import ctypes
import importlib
import importlib.util
import json
import os
import resource
import signal
import sys
import types

_PR_SET_PDEATHSIG = 1


def step(name: str, patience: int = 1) -> None:
    """Tells the parent what is about to be tried, and how many timeouts it may take before it counts as a hang."""
    _say(step=name, patience=patience)


def _say(**message: object) -> None:
    os.write(int(sys.argv[1]), json.dumps(message).encode() + b"\n")


def _load_crosscard() -> None:
    """By path: putting its parent folder on `sys.path` would lend the other environment all our packages."""
    folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(os.path.realpath(__file__))]
    spec = importlib.util.spec_from_file_location("crosscard", os.path.join(folder, "__init__.py"))
    if spec is None or spec.loader is None:
        raise ImportError(f"no package in {folder}")
    sys.modules["crosscard"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["crosscard"])
    # What cards/__init__.py imports is all for the parent, and would double the time that a child takes.
    sys.modules["crosscard.cards"] = types.ModuleType("crosscard.cards")
    sys.modules["crosscard.cards"].__path__ = [os.path.join(folder, "cards")]


def _main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        if sys.version_info < (3, 10):  # noqa: UP036 - this may be any interpreter that the user named
            raise RuntimeError(f"probes need Python 3.10 or later, and this is {sys.version.split()[0]}")
        _load_crosscard()
        module, function = sys.argv[2].split(":")
        _say(value=getattr(importlib.import_module(f"crosscard.{module}"), function)(**json.loads(sys.argv[3])))
    except Exception as error:
        _say(error=type(error).__name__, message=str(error)[:2000])
    os._exit(0)  # Drivers can hang or crash in their exit handlers, after the answer is known.


if __name__ == "__main__":
    _main()
