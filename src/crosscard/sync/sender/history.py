"""What a sender remembers of the last version: a snapshot, recipes, or some of each."""

from collections.abc import Collection
from typing import NamedTuple

import torch

from crosscard.sync.codec.baseline import Baseline
from crosscard.sync.codec.recipe import Recipe
from crosscard.sync.codec.recomputed import Recomputed
from crosscard.sync.device import Device
from crosscard.sync.format.image import BLOCK, Image
from crosscard.sync.format.manifest import some
from crosscard.sync.sender.derived import Recipes
from crosscard.sync.sender.kept import KeptRecipes
from crosscard.sync.sender.snapshot import SnapshotPolicy, mib

_MOVED = "their frozen base is new, or was changed or moved"
_LOADED = "a receiver's loader transforms them, and it has no memory to spare for a copy that deltas could patch"


class Sent(NamedTuple):
    """The version in progress, to send again once the weights have passed or may have changed."""

    image: Image
    snapshot: Baseline | None
    recipes: dict[int, Recipe]

    def holds(self, index: int) -> bool:
        return index in self.recipes or (self.snapshot is not None and self.snapshot.holds(self.image, index))

    def tensor(self, index: int) -> torch.Tensor:
        if index in self.recipes:
            return self.recipes[index].tensor()
        assert self.snapshot is not None
        return self.snapshot.entry(self.image, index)


class Comparison(NamedTuple):
    """What the entries of a version can be compared with."""

    snapshot: bool = False
    """The snapshot holds the last version of its entries."""
    recomputed: Recomputed | None = None
    whole_bytes: int = 0
    """The size of the entries that have neither."""
    whole_reason: str | None = None


class History:
    """Entries with a frozen base are remembered by their recipes, and the others by the snapshot, where it fits."""

    def __init__(self, image: Image, device: Device, forced: bool, timeout: float) -> None:
        self._image, self._device, self._forced, self._timeout = image, device, forced, timeout
        self._frozen: dict[int, Recipe] = {}
        self._kept: KeptRecipes | None = None
        self.loaded: Collection[frozenset[int]] = ()
        """Sets of entries that a receiver cannot patch. Each goes whole, unless all of it is known to be unchanged."""
        self._loaded: set[int] = set()
        self.snapshot = self._new_snapshot()

    @property
    def exists(self) -> bool:
        return self.snapshot.baseline is not None or self._kept is not None

    @property
    def is_whole(self) -> bool:
        """Whether every entry of the next version could be sent again from here."""
        return self.exists and not self.snapshot.left_out and self._loaded <= self._frozen.keys()

    def expect(self, derived: Recipes | None, loaded: Collection[frozenset[int]] = ()) -> None:
        """The next version has these recipes, if any."""
        frozen = {}
        if derived is not None:
            recipes = (derived.by_name.get(entry.name) for entry in self._image.entries)  # codes have none
            frozen = {index: recipe for index, recipe in enumerate(recipes) if recipe and recipe.frozen}
        before = self._frozen.keys() | self._loaded
        self._frozen, self.loaded, self._loaded = frozen, loaded, set().union(*loaded)
        if before != frozen.keys() | self._loaded:
            self.snapshot = self._new_snapshot()
        if not frozen:
            self._kept = None

    def drop(self) -> None:
        self.snapshot.drop()
        self._kept = None

    def open(self, seen_a_step: bool) -> Comparison | str:
        """Make room for the next version. Returns what it can be compared with, or else why there is nothing."""
        filled, kept, snapshot = self.snapshot.baseline is not None, self._kept, self.snapshot
        refusal = None if filled else snapshot.take(seen_a_step)
        self._kept = (kept or KeptRecipes(self._timeout)) if self._frozen else None
        if not filled and kept is None:
            again = "this sync fills the snapshot" if snapshot.baseline else "nothing was kept of the last version"
            return refusal or (again if seen_a_step else "the first sync is dense")
        recomputed = kept.baseline(self._frozen, self._image, self._device) if kept else None
        groups = [(snapshot.left_out, snapshot.shortage)]
        if not filled and not refusal:
            groups = [(self._snapshot_entries(), None)]
        loaded = self._loaded_whole(recomputed.unchanged if recomputed else ())
        if loaded and recomputed:
            recipes = {index: pair for index, pair in recomputed.recipes.items() if index not in loaded}
            unchanged = [index for index in recomputed.unchanged if index not in loaded]
            recomputed = Recomputed(self._image, self._device, recipes, unchanged)
        groups.append(([index for index in sorted(loaded) if index < len(self._image.entries)], _LOADED))
        if self._frozen:
            known = {*recomputed.recipes, *recomputed.unchanged} if recomputed else set()
            groups.append(([index for index in self._frozen if index not in known and index not in loaded], _MOVED))
        sizes = [sum(self._image.sizes[index] for index in indices) for indices, _ in groups]
        reasons = [
            f"{some([self._image.entries[index].name for index in indices])} ({mib(size)}) went whole, as "
            f"{why or 'this sync fills the snapshot'}"
            for (indices, why), size in zip(groups, sizes, strict=True)
            if size
        ]
        return Comparison(filled, recomputed, sum(sizes), "; ".join(reasons) or None)

    def close(self) -> Sent:
        """The version has been encoded, which has brought the snapshot up to date. Do the same for the recipes."""
        if self._kept is not None:
            self._kept.keep(self._frozen)
        return Sent(self._image, self.snapshot.baseline, self._kept.recipes if self._kept else {})

    def _loaded_whole(self, unchanged: Collection[int]) -> set[int]:
        whole = self._loaded.difference(unchanged)
        while more := [each for each in self.loaded if not (each <= whole or each.isdisjoint(whole))]:
            whole = whole.union(*more)
        return whole

    def _snapshot_entries(self) -> list[int]:
        return sorted(set(range(len(self._image.entries))) - self._frozen.keys() - self._loaded)

    def _new_snapshot(self) -> SnapshotPolicy:
        starts = self._image.starts
        entries = {index: range(starts[index], starts[index + 1]) for index in self._snapshot_entries()}
        return SnapshotPolicy(sum(map(len, entries.values())) * BLOCK, self._device, self._forced, entries)
