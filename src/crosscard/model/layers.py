"""Which of a model's layers fall back, and which must be reloaded together."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from torch.nn import Module

from crosscard.model.fit import Fit
from crosscard.model.holdings import Holding, storage_of
from crosscard.model.places import live_tensors, plain_name


class LayerGroup(NamedTuple):
    """Layers, by name, with every trainer tensor that they are made from."""

    layers: tuple[str, ...]
    names: tuple[str, ...]
    reason: str


class Layers:
    """A server rebuilds a whole module to load any part of it, so modules are linked by the tensors that feed them."""

    def __init__(self, model: Module, fit: Fit) -> None:
        self._model, self._order = model, {spec.name: number for number, spec in enumerate(fit.specs)}
        self._paths = {module: path for path, module in model.named_modules()}
        # Of a wrapper and its layer, which have the same plain name, the layer comes last.
        named = model.named_modules(remove_duplicate=False)
        self._modules: dict[str, Module] = {plain_name(path): module for path, module in named}
        self._links: dict[Module | str, set[Module | str]] = defaultdict(set)
        self._reasons: dict[Module | str, str] = {}
        live = live_tensors(model)
        owners = defaultdict(list)
        for name, tensor in live.items():
            owners[id(tensor)].append(self.of(name))
        fed = {(copy.parameter, copy.name) for copy in fit.trace.copies}
        fed |= {(parameter, name) for parameter, names in fit.trace.feeds.items() for name in names}
        for parameter, name in fed:
            self._link(name, [self.of(parameter), *owners[id(live.get(parameter))]])
        self._fed = set(self._links)

    def of(self, parameter: str) -> Module:
        return self._modules[parameter.rpartition(".")[0]]

    def is_fed(self, part: Module | str) -> bool:
        """Whether this module takes a trainer's tensor, or this tensor is known to reach a module."""
        return part in self._fed

    def fall_back(self, part: Module | str, reason: str) -> None:
        """Give up routes for a module or a trainer's tensor, and for all that is linked to it."""
        if self.is_fed(part):
            self._reasons.setdefault(part, reason)

    def derive(self, derived: Iterable[tuple[Holding, str]]) -> None:
        """Fall back for the layers that these tensors seem to be made from. Only a proof can tell that they are."""
        owners = {storage_of(tensor): self.of(name) for name, tensor in live_tensors(self._model).items()}
        for held, reason in derived:
            holder = owners.get(storage_of(held.tensor), held.module) if held.tensor.numel() else held.module
            sources = [holder] if self.is_fed(holder) else self._nearest_fed(self._paths[holder])
            self._link(holder, sources)
            self.fall_back(sources[0], reason)

    def groups(self) -> list[LayerGroup]:
        """In the manifest's order."""
        groups, seen = [], set[Module | str]()
        for start, reason in self._reasons.items():
            if parts := list(self._reach(start, seen)):
                names = sorted((part for part in parts if isinstance(part, str)), key=self._order.__getitem__)
                layers = sorted(self._paths[part] for part in parts if isinstance(part, Module))
                groups.append(LayerGroup(tuple(layers), tuple(names), reason))
        return sorted(groups, key=lambda group: self._order[group.names[0]])

    def together(self) -> list[list[str]]:
        """The trainer's tensors, in the sets that feed the same layers."""
        seen = set[Module | str]()
        sets = ([part for part in self._reach(name, seen) if isinstance(part, str)] for name in self._order)
        return list(filter(None, sets))

    def _nearest_fed(self, path: str) -> list[Module]:
        found = [module for module in self._model.get_submodule(path).modules() if self.is_fed(module)]
        return found if found or not path else self._nearest_fed(path.rpartition(".")[0])

    def _link(self, one: Module | str, others: Collection[Module]) -> None:
        self._links[one].update(others)
        for other in others:
            self._links[other].add(one)

    def _reach(self, start: Module | str, seen: set[Module | str]) -> Iterator[Module | str]:
        waiting = [start]
        while waiting:
            if (part := waiting.pop()) not in seen:
                seen.add(part)
                waiting += self._links[part]
                yield part
