"""Applies crosscard's patches to the installed vLLM or TRL, as a server or a trainer would, and says which took."""

import os
from importlib import import_module
from importlib.util import find_spec

from crosscard.cards.child_main import step
from crosscard.integrations import patching


def states(package: patching.Package) -> dict[str, tuple[str, str, str]]:
    """For each patch: its state, what happens without it, and its description."""
    step(f"import {package}", patience=6)
    from crosscard.integrations import trl, vllm

    if package == "trl":
        trl.install()
    else:
        os.environ["VLLM_SERVER_DEV_MODE"] = "1"  # no server starts, and the guard of those routes is tried too
        vllm.register()
        import_module(f"{vllm.__name__}.{'backend' if find_spec('vllm.distributed.weight_transfer') else 'extension'}")
    rows = ((patching.PATCHES[name], state) for name, state in patching.settled(package).items())
    return {patch.name: (state, patch.if_missing, patch.describe(state)) for patch, state in rows}
