"""Applies crosscard's patches to the installed vLLM or TRL, as a server or a trainer would, and says which took."""

from importlib import import_module
from importlib.util import find_spec

from crosscard.cards.child_main import step
from crosscard.integrations.patch_table import Package


def states(package: Package) -> dict[str, str]:
    step(f"import {package}", patience=6)
    from crosscard.integrations import patching, trl, vllm

    if package == "trl":
        trl.install()
    else:
        vllm.register()
        entry = "engine" if find_spec("vllm.distributed.weight_transfer") else "extension"
        import_module(f"{vllm.__name__}.{entry}")
    return patching.states(package)
