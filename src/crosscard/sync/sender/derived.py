"""Weights that are computed on demand, such as a frozen model with its adapter merged in."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import torch

from crosscard.errors import UsageError
from crosscard.sync.codec.recipe import Recipe
from crosscard.sync.weights import check_loaded, is_sharded, memory_of

NameOf = Callable[[str], str | None]


class DerivedWeights(Mapping[str, torch.Tensor]):
    """A mapping that computes each tensor when it is asked for. A sender reads its recipes, and needs no snapshot.

    Copying it into a dict computes the whole model, and loses the recipes. Use `renamed`.
    """

    @abstractmethod
    def recipes(self) -> "Recipes":
        """How each tensor is computed, as things stand. Return the same object for as long as it is right."""

    def renamed(self, name_of: NameOf) -> "DerivedWeights":
        """A view under the names that `name_of` gives, without those for which it gives None. It computes nothing."""
        return _Renamed(self, name_of)

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.recipes().by_name[name].tensor()

    def __contains__(self, name: object) -> bool:
        return name in self.recipes().by_name

    def __iter__(self) -> Iterator[str]:
        return iter(self.recipes().by_name)

    def __len__(self) -> int:
        return len(self.recipes().by_name)


class Recipes(DerivedWeights):
    """Derived weights with fixed recipes. Names that have the same `Recipe` object are tied."""

    def __init__(self, by_name: Mapping[str, Recipe]) -> None:
        self.by_name = by_name

    def recipes(self) -> "Recipes":
        return self

    @cached_property
    def sharded(self) -> bool:
        return any(is_sharded(recipe.base) for recipe in self.by_name.values())

    def check_loaded(self) -> None:
        """Refuse terms whose memory has been freed. A survey does that for the bases."""
        names, factors = self._factors
        if self.sharded or not all(map(torch.Tensor.data_ptr, factors)):
            for name, factor in zip(names, factors, strict=True):
                check_loaded(f"{name} (its adapter)", factor)

    @cached_property
    def _factors(self) -> tuple[list[str], list[torch.Tensor]]:
        terms = [(name, term) for name, recipe in self.by_name.items() for term in recipe.terms]
        return [name for name, _ in terms] * 2, [term.left for _, term in terms] + [term.right for _, term in terms]

    @cached_property
    def likenesses(self) -> Mapping[str, torch.Tensor]:
        """For a survey: tensors with the dtypes, shapes, devices and ties of these, but not their values."""
        likeness: dict[Recipe, torch.Tensor] = {}
        taken: set[int] = set()
        for recipe in dict.fromkeys(self.by_name.values()):
            base = recipe.base
            memory = memory_of(base)
            if memory in taken:  # two results from one base must not look tied
                base = torch.empty(1, dtype=base.dtype, device=base.device).expand(base.shape)
            taken.add(memory)
            likeness[recipe] = base
        return {name: likeness[recipe] for name, recipe in self.by_name.items()}


class _Renamed(DerivedWeights):
    def __init__(self, weights: DerivedWeights, name_of: NameOf) -> None:
        self._weights, self._name_of = weights, name_of
        self._last: tuple[Recipes, Recipes] | None = None

    def recipes(self) -> Recipes:
        given = self._weights.recipes()
        if self._last is None or self._last[0] is not given:
            origins: dict[str, str] = {}
            for old in given.by_name:
                if (new := self._name_of(old)) is not None and origins.setdefault(new, old) != old:
                    raise UsageError(f"{origins[new]!r} and {old!r} would both be sent as {new!r}. Check `rename`.")
            self._last = given, Recipes({new: given.by_name[old] for new, old in origins.items()})
        return self._last[1]
