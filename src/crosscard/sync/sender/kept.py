"""What a sender keeps of derived weights in place of a snapshot: a copy of each frozen tensor's low-rank terms."""

from collections.abc import Mapping
from typing import Any

import torch

from crosscard.sync.codec.recipe import Recipe
from crosscard.sync.codec.recomputed import Recomputed
from crosscard.sync.codec.sums import TensorSums
from crosscard.sync.device import Device
from crosscard.sync.format.image import Image
from crosscard.sync.weights import places


class KeptRecipes:
    """The last version's recipes for the entries with a frozen base."""

    def __init__(self, timeout: float) -> None:
        self.recipes: dict[int, Recipe] = {}
        self._sums = TensorSums(timeout)
        self._stamps: dict[int, object] = {}
        self._coming: dict[int, object] | None = None
        """The stamps of the version in progress."""
        self._given: Mapping[int, Recipe] = {}
        self._factors: list[torch.Tensor] = []
        self._copies: list[torch.Tensor] = []
        self._places: object = None
        self._steady = False
        """The version in progress has the last one's recipes, with every tensor in its place."""
        self._pairing: tuple[dict[int, tuple[Recipe, Recipe]], list[int], dict[object, Any]] | None = None

    def baseline(self, recipes: Mapping[int, Recipe], image: Image, device: Device) -> Recomputed:
        """For a version with these `recipes`. It leaves out any entry whose base is not what it was."""
        self._coming = stamps = self._stamp(recipes)
        self._steady = stamps == self._stamps and self._same_factors(recipes)
        if self._steady and self._pairing:
            return Recomputed(image, device, *self._pairing)
        pairs, unchanged = {}, []
        for index, new in recipes.items():
            if self._stamps.get(index) == stamps[index]:
                old = self.recipes[index]
                if (old.terms or new.terms) and image.sizes[index]:
                    pairs[index] = old, new
                else:
                    unchanged.append(index)
        baseline = Recomputed(image, device, pairs, unchanged)
        self._pairing = (pairs, unchanged, baseline.memo) if self._steady else None
        return baseline

    @torch.no_grad()
    def keep(self, recipes: Mapping[int, Recipe]) -> None:
        """These have been encoded, and are the last version from now on."""
        stamps, steady = self._coming or self._stamp(recipes), self._steady
        self._stamps, self._coming, self._steady = {}, None, False
        if not (steady or self._same_factors(recipes)):
            self._given, self.recipes, self._copies = {}, {}, []  # frees the old copies first
            self._factors = [each for recipe in recipes.values() for term in recipe.terms for each in term[:2]]
            with torch.inference_mode(False):  # a later call may write them outside inference mode
                self._copies = [torch.empty_like(each) for each in self._factors]
            copies = iter(self._copies)
            for index, recipe in recipes.items():
                terms = tuple(term._replace(left=next(copies), right=next(copies)) for term in recipe.terms)
                self.recipes[index] = Recipe(recipe.base, terms, frozen=True)
            self._given, self._places = recipes, places(self._factors)
        if self._copies:
            torch._foreach_copy_(self._copies, self._factors)
        self._stamps = stamps

    def _stamp(self, recipes: Mapping[int, Recipe]) -> dict[int, object]:
        """Each is equal until its base is written, by any means, or moved."""
        bases = [recipe.base for recipe in recipes.values()]
        sums = self._sums.start(bases)
        where = places(bases)
        return dict(zip(recipes, zip(sums().tolist(), *where, strict=True), strict=True))

    def _same_factors(self, recipes: Mapping[int, Recipe]) -> bool:
        return recipes == self._given and places(self._factors) == self._places
