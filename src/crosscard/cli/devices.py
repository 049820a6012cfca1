"""`crosscard devices`"""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from crosscard.text import printable

if TYPE_CHECKING:
    from crosscard.cards import Card


def devices(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the cards, and the index each has under this environment."""
    from dataclasses import asdict

    from crosscard.cards import survey

    inventories = survey()
    cards = [card for found in inventories for card in found.cards]
    problems = [problem for found in inventories for problem in found.problems]
    if as_json:
        print(json.dumps({"cards": list(map(asdict, cards)), "problems": list(map(asdict, problems))}, indent=2))
    else:
        if cards or all(problem.minor for problem in problems):
            print_cards(cards)
        else:
            print("No card could be listed.", flush=True)
        for problem in problems:
            print(f"warning: {printable(problem.text)}", file=sys.stderr)
    if any(problem.id in ("driver-hang", "driver-crash") for problem in problems):
        raise typer.Exit(1)


def print_cards(cards: Sequence[Card]) -> None:
    if not cards:
        print("No Intel or NVIDIA card found.")
    for card in cards:
        place = "hidden" if card.index is None else f"{card.device}:{card.index}"
        memory = f"{card.memory_bytes / 2**30:.1f} GiB" if card.memory_bytes else "memory unknown"
        kind = ("integrated" if card.integrated else "discrete") + ("" if card.tile is None else f", tile {card.tile}")
        facts = {
            "PCI": card.pci,
            "link": card.pcie_generation and card.pcie_lanes and f"PCIe {card.pcie_generation}.0 x{card.pcie_lanes}",
            "NUMA node": card.numa_node,
            "driver": card.driver_build,
        }
        for line in (
            f"{place:<7} card {card.card}: {card.name}, {memory}, {kind}",
            "        " + ", ".join(f"{name} {'unknown' if value is None else value}" for name, value in facts.items()),
            f"        UUID {card.uuid}, DRM {' '.join(card.drm_nodes) or 'unknown'}",
        ):
            print(printable(line).replace("\n", "\\n"))
