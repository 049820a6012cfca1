"""Asks Intel's driver what masks show, and prints each answer that crosscard's model of them did not predict.

Runs under `stack.driver_python`, with the masks as its arguments.
"""

import itertools
import os
import sys

from crosscard import UsageError
from crosscard.cards import apply_changes, intel, take_inventory

MASKS = (
    *("0", "1", "2", "1,0", "0,0", "9", "", "default", "abc", "0,", ",0", " 1", "1x", "0x1", "01", "-1", "0,abc"),
    *("0.0", "0.1", "1.1", "0.0,0.1", "0.1,1.0", "0.1,1", "0.2", "0.0.0", "4294967297"),
)


def ask(mask, env=os.environ):
    [outcome] = intel._ask([mask], env, sys.executable)
    return outcome


def misread(masks):
    listed, tiles = intel._parse(ask(None))
    assert listed, "the driver lists no card"
    ordered = intel.mask_order(listed, os.environ)
    counts = [len(tiles[card.uuid]) or 1 for card in ordered]
    for mask in masks:
        reading, outcome = intel.read_mask(mask, counts, intel.is_composite(listed, os.environ)), ask(mask)
        expected = {(ordered[n] if t is None else tiles[ordered[n].uuid][t]).uuid for n, t in reading.shown}
        seen = {card.uuid for card in intel._parse(outcome)[0]}
        # On a value that the model calls fatal, the driver may abort or return an error.
        if seen != expected or (intel._broke(outcome) and not reading.fatal):
            yield f"{mask!r} should show {expected}, and showed {seen} {outcome.detail}"


def miswritten():
    inventory = take_inventory("xpu")
    for indices in (each for size in (1, 2) for each in itertools.combinations(range(len(inventory.visible)), size)):
        try:
            env = apply_changes(os.environ, inventory.show(indices))
        except UsageError:  # cards that one process cannot use together
            continue
        seen = [card.uuid for card in intel._parse(ask(env[intel.MASK], env))[0]]
        if seen != [inventory.visible[at].uuid for at in indices]:
            yield f"{inventory.show(indices)} should show the cards with indices {indices}, and showed {seen}"


if __name__ == "__main__":
    sys.exit("\n".join([*misread(sys.argv[1:]), *miswritten()]) or None)
