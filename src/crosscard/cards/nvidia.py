"""Lists NVIDIA cards, and reads `CUDA_VISIBLE_DEVICES` as CUDA does."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from crosscard.cards import sysfs
from crosscard.cards.card import Card, Problem
from crosscard.cards.child import Job, probe_timeout, run_children

VISIBLE = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"

_NUMBER = re.compile(r"\s*\+?0*([0-9]{1,9})(?![0-9])")
_NO_DRIVER = ("NVMLError_LibraryNotFound", "NVMLError_DriverNotLoaded")


def list_cards(env: Mapping[str, str]) -> tuple[list[Card], list[Problem]]:
    timeout = probe_timeout(env)
    [outcome] = run_children([Job("cards.nvml:list_devices", env)], timeout)
    if outcome.status != "ok":
        text = f"Listing NVIDIA cards: {outcome.detail}."
        if outcome.status == "error":
            return [], [] if outcome.error in _NO_DRIVER else [Problem("no-device", text)]
        return [], [Problem("driver-hang" if outcome.status == "hang" else "driver-crash", text)]

    cards = [Card(**fields, device="cuda") for fields in outcome.value]
    ordered = cards
    if _mixed(cards) and env.get(ORDER) != "PCI_BUS_ID":
        # CUDA puts the fastest card first, by a rule of its own. Starting it is slow, so ask only where it matters.
        unmasked = {name: value for name, value in env.items() if name != VISIBLE}
        uuids = run_children([Job("cards.nvml:cuda_order", unmasked)], timeout)[0].value or []
        ordered = sorted(cards, key=lambda card: uuids.index(card.uuid) if card.uuid in uuids else len(uuids))
    visible, warnings = read_visible(env.get(VISIBLE), ordered)
    # vLLM 0.14 takes numbers only, so UUIDs are kept for those who already use them.
    by_uuid = any(prefix in env.get(VISIBLE, "") for prefix in ("GPU-", "MIG-"))
    numbered = [
        replace(
            sysfs.with_kernel_facts(card),
            index=visible.index(card) if card in visible else None,
            mask_entry=card.uuid if by_uuid or card.tile is not None else str(card.card),
        )
        for card in cards
    ]
    return numbered, [Problem("misleading-mask", text) for text in warnings]


def read_visible(value: str | None, cards: Sequence[Card]) -> tuple[list[Card], list[str]]:
    """The cards that `value` shows of `cards`, which are in CUDA's order, and where it misleads."""
    numbered = [card for card in cards if not card.tile]  # A number reaches only a GPU's first MIG instance.
    if value is None:
        return numbered, []
    if value.strip() in ("", "-1"):  # The usual ways to hide every card.
        return [], []
    shown: list[Card] = []
    notes = []
    for entry in (entry.strip() for entry in value.removesuffix(",").split(",")):
        if entry.startswith(("GPU-", "MIG-")):
            matches = [card for card in cards if card.uuid.startswith(entry)]
        else:
            number = _NUMBER.match(entry)
            matches = numbered[int(number[1]) :][:1] if number else []
            if matches and number and entry != number[1]:
                notes.append(f"{entry!r} is read as {number[1]}")
        if len(matches) != 1:
            notes.append(f"{entry!r} does not name one of the {len(cards)} card(s), so the list ends before it")
            break
        if matches[0] in shown:
            shown, notes = [], [f"{entry!r} repeats a card, which hides them all"]
            break
        shown += matches
    return shown, [f"{VISIBLE}={value!r}: {'; '.join(notes)}."] if notes else []


def changes_to_show(cards: Sequence[Card], host: Sequence[Card]) -> dict[str, str | None]:
    changes: dict[str, str | None] = {VISIBLE: ",".join(card.mask_entry for card in cards)}
    if _mixed(host):
        changes[ORDER] = "PCI_BUS_ID"
    return changes


def _mixed(cards: Sequence[Card]) -> bool:
    return len({card.name for card in cards}) > 1
