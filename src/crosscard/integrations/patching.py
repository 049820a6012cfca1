"""Applies the patches of `patch_table`, and keeps what became of each in this process.

A patch waits until its package imports the target. Plugins load in every vLLM process, and importing the worker in each
would cost seconds, and start the driver where there is no need of it.
"""

import os
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from operator import attrgetter
from types import ModuleType

import wrapt

from crosscard.errors import UsageError
from crosscard.integrations.patch_table import PATCHES, Package

APPLIED, NOT_NEEDED, WAITING, MISSING = "applied", "not needed", "waiting for its module", "missing"
_OVERRIDE = "CROSSCARD_ALLOW_MISSING_PATCHES"

_states: dict[str, str] = {}
_unless: dict[str, Callable[[], bool]] = {}
"""An entry for each patch that has been asked for."""


class NotNeeded(Exception):
    """Raised by a patch that finds, before it changes anything, that this release does without it."""


def after_import(name: str, patch: Callable[[ModuleType], None]) -> None:
    """Call `patch` with the module `name` once that is imported, which may be now."""
    wrapt.register_post_import_hook(patch, name)


def apply(name: str, change: Callable[[ModuleType], None], *, unless: Callable[[], bool] = lambda: False) -> None:
    """Have `change` patch the module of the table's row `name`, if all its targets are there. Only a first call counts.

    `unless` tells whether this release does without the patch. It is asked late, so it may import what it likes.
    """
    if name in _unless:
        return
    _states[name], _unless[name] = WAITING, unless
    for module in PATCHES[name].modules:
        after_import(module, partial(_change, name, change))


def apply_now(name: str, change: Callable[[ModuleType], None]) -> None:
    """Import the module of the row `name`, and then `apply` the change."""
    for module in PATCHES[name].modules:
        _import_if_present(module)
    apply(name, change)


def skip(*names: str) -> None:
    """Note that these patches are not needed, unless `apply` is called for them, before or after."""
    for name in names:
        _states.setdefault(name, NOT_NEEDED)


def states(package: Package) -> dict[str, str]:
    """What became of each patch of `package`. Imports the targets of those that a sync rests on, to find out."""
    return {name: _state(name) for name, patch in PATCHES.items() if patch.package == package}


def refusal(found: Mapping[str, str]) -> str | None:
    """Why no sync may run with the patches as `states` found them, if one that it rests on is missing."""
    allowed = os.environ.get(_OVERRIDE, "").replace(",", " ").split()
    missing = [
        name
        for name, state in found.items()
        if state.startswith(MISSING) and PATCHES[name].if_missing == "refuse" and name not in allowed
    ]
    if not missing:
        return None
    reasons = " ".join(describe(name, found[name]) for name in missing)
    return (
        f"crosscard refuses to sync. {reasons} Use a release that crosscard supports, or accept the risk with "
        f"{_OVERRIDE}={','.join(allowed + missing)}."
    )


def describe(name: str, state: str) -> str:
    """A patch's state, with its reason and the releases that it is for."""
    patch = PATCHES[name]
    return f"The patch {name!r}, for {patch.package} {patch.versions}, is {state}. {patch.reason}"


def _change(name: str, change: Callable[[ModuleType], None], module: ModuleType) -> None:
    patch = PATCHES[name]
    try:
        attrgetter(*patch.targets)(module)
        change(module)
    except NotNeeded:
        _states[name] = NOT_NEEDED
    except Exception as error:
        _states[name] = _missing(error)
        if patch.if_missing == "stop":
            raise UsageError(f"{describe(name, _states[name])} Use a release that crosscard supports.") from error
    else:
        if _states[name] == WAITING:  # one module's success does not make up for another's failure
            _states[name] = APPLIED


def _state(name: str) -> str:
    patch = PATCHES[name]
    if (
        patch.if_missing not in ("refuse", "avoid") and patch.package == "vllm"
    ):  # its target may need a card to be imported
        return _states.get(name, NOT_NEEDED)
    if name not in _unless:
        return _states.get(name, f"{MISSING} (crosscard's plugin was not loaded: check VLLM_PLUGINS)")
    if _states[name] == APPLIED:
        return APPLIED
    try:
        if _unless[name]():
            return NOT_NEEDED
        for module in patch.modules:
            _import_if_present(module)
    except Exception as error:
        return _missing(error)
    return f"{MISSING} (no module {' or '.join(patch.modules)})" if _states[name] == WAITING else _states[name]


def _import_if_present(module: str) -> None:
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise


def _missing(error: Exception) -> str:
    return f"{MISSING} ({type(error).__name__}: {error!s:.200})"
