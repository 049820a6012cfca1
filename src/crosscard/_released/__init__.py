"""Keeps released import paths and names working after the code behind them has moved.

The table files of this package have these dicts:

- `MODULES`: a module that is gone, and the module that now has its names.
- `NAMES`: for a released module, gone or not, each name that is elsewhere or was renamed, as `"module:name"`.
- `MEMBERS`: for a class of today, as `"module:Class"`, each released attribute and its name of today.
- `KEYWORDS`: for a released module, its functions and methods whose arguments were renamed, each with the new names.
- `ADAPTERS`: for a released module, a function that restores what changed in more than its name.

Nothing of a module that is gone is imported or wrapped until its path is used. The project's own code uses today's
paths.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from crosscard._released import doctor, integrations, sync

MODULES = sync.MODULES | integrations.MODULES
NAMES = sync.NAMES | integrations.NAMES | doctor.NAMES
MEMBERS = sync.MEMBERS | integrations.MEMBERS
KEYWORDS = sync.KEYWORDS | doctor.KEYWORDS
ADAPTERS = sync.ADAPTERS

_AMENDED = {*NAMES, *KEYWORDS, *(owner.partition(":")[0] for owner in MEMBERS)}


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def _home(module: str, name: str) -> tuple[ModuleType, str]:
    """The module that has a released name today, and what it calls it."""
    if place := NAMES.get(module, {}).get(name):
        home, _, name = place.partition(":")
        return import_module(home), name
    if module not in MODULES or name.startswith("__"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return import_module(MODULES[module]), name


def _look_up(module: str, name: str) -> Any:
    return import_module(f"{module}.{name}") if f"{module}.{name}" in MODULES else getattr(*_home(module, name))


def _alias(kind: type, name: str) -> Any:
    if inspect.isfunction(method := getattr(kind, name, None)):
        return wraps(method)(lambda self, *args, **kwargs: getattr(self, name)(*args, **kwargs))
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


def with_keywords(function: Callable[..., Any], renamed: dict[str, str]) -> Any:
    """`function`, taking each released keyword as well as its name of today."""

    @wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return function(*args)
        return function(*args, **{renamed.get(name, name): value for name, value in kwargs.items()})

    old, today = {new: old for old, new in renamed.items()}, inspect.signature(function)
    parameters = [each.replace(name=old.get(each.name, each.name)) for each in today.parameters.values()]
    vars(call)["__signature__"] = today.replace(parameters=parameters)
    return call


def _restore_calls(module: ModuleType) -> None:
    for place, renamed in KEYWORDS.get(module.__name__, {}).items():
        kind, _, name = place.rpartition(".")
        owner = getattr(module, kind) if kind else module
        setattr(owner, name, with_keywords(getattr(owner, name), renamed))
    if adapter := ADAPTERS.get(module.__name__):
        resolve_name(adapter)()


class _GoneModule(ModuleType):
    """Reads and writes the names where they are today, so that patching one through its old path still has effect."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__replaced__: dict[str, list[object]] = {}

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [name for name in dir(self) if not name.startswith("_")]
        return _look_up(self.__name__, name)

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_own(name):
            super().__setattr__(name, value)
            return
        if hasattr(self, name):
            self.__replaced__.setdefault(name, []).append(getattr(self, name))
        setattr(*_home(self.__name__, name), value)

    def __delattr__(self, name: str) -> None:
        if self._is_own(name):
            super().__delattr__(name)
        elif replaced := self.__replaced__.get(name):
            # Patchers take a name that `vars` lacks for an inherited one, and undo their patch by deleting it.
            setattr(*_home(self.__name__, name), replaced.pop())
        else:
            delattr(*_home(self.__name__, name))

    def __dir__(self) -> list[str]:
        return sorted({*dir(import_module(MODULES[self.__name__])), *NAMES.get(self.__name__, ())})

    def _is_own(self, name: str) -> bool:
        return name.startswith("__") or f"{self.__name__}.{name}" in MODULES


class _GoneLoader:
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _GoneModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        import_module(MODULES[module.__name__])  # a missing dependency fails the import, as it did
        _restore_calls(module)


class _AmendingLoader:
    """Loads a module of today, and gives it and its classes the released names that they lack."""

    def __init__(self, loader: object) -> None:
        self._loader: Any = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        if module.__name__ in NAMES:
            vars(module)["__getattr__"] = partial(_look_up, module.__name__)
        for owner, members in MEMBERS.items():
            home, _, kind = owner.partition(":")
            if home == module.__name__:
                for old, new in members.items():
                    setattr(getattr(module, kind), old, _alias(getattr(module, kind), new))
        _restore_calls(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in MODULES:
            loader: Any = _GoneLoader()
            return ModuleSpec(name, loader, is_package=any(old.startswith(f"{name}.") for old in MODULES))
        if name in _AMENDED and (spec := PathFinder.find_spec(name, path, target)):
            spec.loader = _AmendingLoader(spec.loader)  # type: ignore[assignment]
            return spec
        return None
