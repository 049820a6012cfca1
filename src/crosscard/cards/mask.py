"""`ZE_AFFINITY_MASK` and its companions, as Intel's compute runtime reads them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from crosscard.cards.card import Card

MASK = "ZE_AFFINITY_MASK"
HIERARCHY = "ZE_FLAT_DEVICE_HIERARCHY"
PCI_ORDER = "ZE_ENABLE_PCI_ID_DEVICE_ORDER"
HIERARCHIES = ("COMPOSITE", "FLAT", "COMBINED")

_STOUL = re.compile(r"[ \t-\r]*([+-]?)(0[xX][0-9a-fA-F]+|0[0-7]*|[0-9]+)")
_PLAIN = re.compile(r"\s*(0|[1-9][0-9]{0,8})(\.(0|[1-9][0-9]{0,8}))?\s*")


@dataclass(frozen=True)
class MaskReading:
    """What Intel's runtime makes of a value of `ZE_AFFINITY_MASK`."""

    shown: tuple[tuple[int, int | None], ...]
    """(number, tile) in ascending order. The tile is None for a whole device."""
    warnings: tuple[str, ...] = ()
    fatal: bool = False
    """The runtime's parser throws on the value, or its behaviour is undefined."""


def read_mask(value: str | None, tiles: Sequence[int], composite: bool) -> MaskReading:
    """What `value` shows of the devices, which have `tiles[number]` tiles each."""
    everything = tuple((number, None) for number in range(len(tiles)))
    if value is None or value == "default":
        return MaskReading(everything)
    if not value:
        return MaskReading(everything, (f"{MASK} is empty, which shows every card. It does not hide them.",))

    notes: list[str] = []
    chosen: dict[int, set[int]] = {}
    for entry in value.removesuffix(",").split(","):
        parts = [_stoul(part) for part in entry.removesuffix(".").split(".")]
        number, tile = parts[0], parts[1] if len(parts) > 1 else None
        if number is None or None in parts or len(parts) > 2:
            why = f"{entry!r} is not a number, and the runtime may abort on it. Write numbers, such as 0,1"
            return MaskReading((), (f"{MASK}={value!r}: {why}.",), fatal=True)
        if number >= len(tiles):
            notes.append(f"{entry!r} is skipped, as the host has {len(tiles)} device(s) to number from 0")
        elif tile is not None and not composite:
            notes.append(f"{entry!r} is skipped, as only {HIERARCHY}=COMPOSITE takes card.tile")
        elif tile is not None and tile >= tiles[number]:
            notes.append(f"{entry!r} is skipped, as card {number} has {tiles[number]} tile(s)")
        else:
            if not _PLAIN.fullmatch(entry):
                notes.append(f"{entry!r} is read as {number}" + ("" if tile is None else f".{tile}"))
            wanted = set(range(tiles[number])) if tile is None else {tile}
            if wanted <= chosen.setdefault(number, set()):
                notes.append(f"{entry!r} repeats a card, which is shown once")
            chosen[number] |= wanted
    if list(chosen) != sorted(chosen):
        notes.append(f"a mask never reorders, so index 0 is card {min(chosen)}")
    shown = tuple(
        (number, min(kept) if len(kept) == 1 < tiles[number] else None) for number, kept in sorted(chosen.items())
    )
    return MaskReading(shown, (f"{MASK}={value!r}: {'; '.join(dict.fromkeys(notes))}.",) if notes else ())


def _stoul(text: str) -> int | None:
    """C++'s `stoul` with base 0, cut to 32 bits. None where it throws."""
    match = _STOUL.match(text)
    if not match:
        return None
    sign, digits = match.groups()
    base = 16 if digits[:2].lower() == "0x" else 8 if digits[0] == "0" else 10
    if base == 10 and len(digits) > 20:
        return None
    number = int(digits, base)
    return None if number >= 2**64 else (-number if sign == "-" else number) % 2**32


def mask_order(cards: Sequence[Card], env: Mapping[str, str]) -> list[Card]:
    """`cards` as a mask numbers them: by PCI address, and discrete ones first unless PCI order is asked for."""
    if any(card.pci is None for card in cards):
        return list(cards)
    pci_only = bool(_stoul(env.get(PCI_ORDER, "0")))
    return sorted(cards, key=lambda card: (card.integrated and not pci_only, card.pci))


def is_composite(cards: Sequence[Card], env: Mapping[str, str]) -> bool:
    """Whether a mask's numbers count whole GPUs. The default depends on the product, so it is read off `cards`."""
    if env.get(HIERARCHY) in HIERARCHIES:
        return env[HIERARCHY] == "COMPOSITE"
    return all(card.tile is None for card in cards)
