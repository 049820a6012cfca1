"""Which cards exist, and what a given environment shows."""

from crosscard.cards.card import Card, Device, Problem
from crosscard.cards.inventory import Inventory, apply_changes, inventory_for, preferred, survey, take_inventory

__all__ = [
    "Card",
    "Device",
    "Inventory",
    "Problem",
    "apply_changes",
    "inventory_for",
    "preferred",
    "survey",
    "take_inventory",
]
