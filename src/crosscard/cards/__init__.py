"""Which cards exist, and what a given environment shows.

This package imports the standard library alone, because probes load it into environments that lack crosscard.
"""

from crosscard.cards.card import Card, Device, Problem
from crosscard.cards.inventory import Inventory, apply_changes, preferred, survey, take_inventory

__all__ = ["Card", "Device", "Inventory", "Problem", "apply_changes", "preferred", "survey", "take_inventory"]
