"""Changes to other packages' code. Each is a `Patch`, declared beside the code that it puts in.

A patch waits until its package imports the target. Plugins load in every vLLM process, and importing the worker in each
would cost seconds, and start the driver where there is no need of it.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from importlib import import_module
from operator import attrgetter
from types import ModuleType
from typing import Any, Literal, TypeVar

import wrapt

from crosscard.errors import UsageError, tag

F = TypeVar("F", bound=Callable[..., Any])
Package = Literal["vllm", "sglang", "trl", "verl", "openrlhf"]

APPLIED, NOT_NEEDED, WAITING, MISSING = "applied", "not needed", "waiting for its module", "missing"
ALL_VLLM, ALL_TRL = "0.14 to 0.36", "1.11 to 1.20"
_OVERRIDE = "CROSSCARD_ALLOW_MISSING_PATCHES"

PATCHES: dict[str, "Patch"] = {}
"""Those of the modules that have been imported."""


@dataclass(eq=False)
class Patch:
    """One change to another package's code. It is made whole, or not at all if a target is missing."""

    name: str
    package: Package
    modules: tuple[str, ...]
    """Where the targets live. Several are the places that they have had in different releases."""
    reason: str
    versions: str
    """The releases that need it, among those that were checked."""
    if_missing: Literal["refuse", "stop", "avoid", "report"]
    """`refuse` any sync, `stop` the server from starting, `avoid` what needs it, or only `report` it."""
    _: KW_ONLY
    needs: tuple[str, ...] = ()
    """The attributes of the module that it relies on, besides those that it wraps."""
    unless: Callable[[ModuleType], bool] = lambda module: False
    """Whether a release does without it."""
    state: str = field(default=NOT_NEEDED, init=False)
    """What became of it in this process."""

    def __post_init__(self) -> None:
        PATCHES[self.name] = self
        self._wrappers: dict[str, Callable[..., Any]] = {}
        self._changes: list[Callable[[Any], None]] = []
        self._asked = False

    def wraps(self, target: str) -> Callable[[F], F]:
        """The function replaces `target`. It gets the original, a method's instance, and then the arguments."""

        def register(function: F) -> F:
            def call(original: Any, instance: Any, args: Any, kwargs: Any) -> Any:
                return function(original, *(() if instance is None else (instance,)), *args, **kwargs)

            self._wrappers[target] = call
            return function

        return register

    def changes(self, function: F) -> F:
        """The function gets the module, for what is more than a wrapper."""
        self._changes.append(function)
        return function

    def apply(self) -> None:
        """Once its module is imported, which may be now. Only a first call counts."""
        if not self._asked:
            self._asked, self.state = True, WAITING
            for module in self.modules:
                after_import(module, self._change)

    def apply_now(self) -> None:
        self.apply()
        self.load()

    def load(self) -> None:
        """Import its module, if it is waiting for that."""
        for module in self.modules if self.state == WAITING else ():
            try:
                import_module(module)
            except Exception as error:
                if not (isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")):
                    self.state = _missing(error)

    def describe(self, state: str) -> str:
        return f"The patch {self.name!r}, for {self.package} {self.versions}, is {state}. {self.reason}"

    def _change(self, module: ModuleType) -> None:
        try:
            if self.unless(module):
                self.state = NOT_NEEDED
                return
            for target in (*self.needs, *self._wrappers):
                attrgetter(target)(module)
            for target, call in self._wrappers.items():
                wrapt.wrap_function_wrapper(module, target, call)
            for change in self._changes:
                change(module)
        except Exception as error:
            self.state = _missing(error)
            if self.if_missing == "stop":
                raise UsageError(
                    f"{self.describe(self.state)} Use a release that crosscard supports.", finding="patch-missing"
                ) from error
        else:
            if self.state == WAITING:  # one module's success does not make up for another's failure
                self.state = APPLIED


def after_import(name: str, patch: Callable[[ModuleType], None]) -> None:
    """Call `patch` with the module `name` once that is imported, which may be now."""
    wrapt.register_post_import_hook(patch, name)


def states(package: Package) -> dict[str, str]:
    """What has become of each patch of `package` in this process, so far."""
    return {name: patch.state for name, patch in PATCHES.items() if patch.package == package}


def settled(package: Package) -> dict[str, str]:
    """`states`, once the modules have been imported."""
    for patch in list(PATCHES.values()):
        if patch.package == package:
            patch.load()
    return across([states(package)])


def across(processes: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """The states in a whole server, from those of each process. A module that none has imported is missing."""
    found = merged(processes)
    return {
        name: f"{MISSING} (no module {' or '.join(PATCHES[name].modules)})" if state == WAITING else state
        for name, state in found.items()
    }


def merged(processes: Iterable[Mapping[str, str]]) -> dict[str, str]:
    pairs = [pair for each in processes for pair in each.items()]
    order = {WAITING: 0, NOT_NEEDED: 1, APPLIED: 2}
    return dict.fromkeys(dict(pairs), WAITING) | dict(sorted(pairs, key=lambda pair: order.get(pair[1], len(order))))


def refusal(found: Mapping[str, str]) -> str | None:
    """Why no sync may run with the patches in these states, if one that it rests on is missing."""
    allowed = os.environ.get(_OVERRIDE, "").replace(",", " ").split()
    missing = [
        name
        for name, state in found.items()
        if state.startswith(MISSING) and PATCHES[name].if_missing == "refuse" and name not in allowed
    ]
    if not missing:
        return None
    reasons = " ".join(PATCHES[name].describe(found[name]) for name in missing)
    return (
        f"crosscard refuses to sync. {reasons} Use a release that crosscard supports, or accept the risk with "
        f"{_OVERRIDE}={','.join(allowed + missing)}." + tag("patch-missing")
    )


def _missing(error: Exception) -> str:
    return f"{MISSING} ({type(error).__name__}: {error!s:.200})"
