"""A host's cards as one environment shows them, and the changes to it that show fewer."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from crosscard.cards import intel, nvidia
from crosscard.cards.card import Card, Device, Problem
from crosscard.errors import UsageError


@dataclass(frozen=True)
class Inventory:
    """The host's cards of one kind, as an environment shows them."""

    device: Device
    cards: tuple[Card, ...]
    """Every card of this kind on the host, hidden ones too."""
    problems: tuple[Problem, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The environment that the indices hold for."""

    @property
    def visible(self) -> tuple[Card, ...]:
        """The cards within the environment's mask and selector. `visible[i].index` is `i`."""
        return tuple(sorted((c for c in self.cards if c.index is not None), key=lambda card: card.index or 0))

    @property
    def together(self) -> tuple[Card, ...]:
        """The leading visible cards, which one torch process sees. The rest need a mask of their own."""
        return tuple(intel.used_by_torch(self.visible))

    def show(self, indices: Sequence[int]) -> dict[str, str | None]:
        """The changes to the environment that show exactly these visible cards. None removes a variable.

        CUDA numbers them in the order given. Level Zero always keeps the host's order.
        """
        visible = self.visible
        if not indices or len(set(indices)) < len(indices) or not all(0 <= at < len(visible) for at in indices):
            raise UsageError(
                f"Cannot show cards {list(indices)}: this environment has {len(visible)} {self.device} card(s), "
                "numbered from 0, and each may be named once. `crosscard devices` lists them."
            )
        chosen = [visible[at] for at in indices]
        if self.device == "xpu":
            return intel.changes_to_show(chosen, self.env)
        return nvidia.changes_to_show(chosen, self.cards)


def take_inventory(device: Device, env: Mapping[str, str] | None = None, python: str = sys.executable) -> Inventory:
    """Asks the drivers, in child processes. One that is missing, hangs or crashes gives no cards, and never raises."""
    env = dict(os.environ if env is None else env)
    cards, problems = intel.list_cards(env, python) if device == "xpu" else nvidia.list_cards(env)
    return Inventory(device, tuple(cards), tuple(problems), env)


def survey(env: Mapping[str, str] | None = None, python: str = sys.executable) -> tuple[Inventory, Inventory]:
    """The Intel inventory and the NVIDIA one."""
    return take_inventory("xpu", env, python), take_inventory("cuda", env, python)


def preferred(inventories: Sequence[Inventory]) -> Inventory | None:
    """The inventory that `--device auto` means, or None for the CPU.

    Intel cards that are there but out of reach count: they call for a diagnosis, not for a quiet run on the CPU.
    """
    ranks = (
        lambda found: any(not card.integrated for card in found.visible),
        lambda found: any(problem.id in ("driver-hang", "driver-crash", "bad-selector") for problem in found.problems),
        lambda found: found.visible or (found.device == "xpu" and found.cards),
    )
    return next((found for rank in ranks for found in inventories if rank(found)), None)


def inventory_for(device: str, env: Mapping[str, str] | None = None) -> Inventory | None:
    """The inventory that `--device auto`, `xpu`, `cuda` or `cpu` means. None is the CPU."""
    if device == "auto":
        return preferred(survey(env))
    return None if device == "cpu" else take_inventory("xpu" if device == "xpu" else "cuda", env)


def apply_changes(env: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in {**env, **changes}.items() if value is not None}
