"""Lists Intel cards. The model explains the environment; the driver has the last word on it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from crosscard.cards import sysfs
from crosscard.cards.card import Card, Problem
from crosscard.cards.child import TIMEOUT_VARIABLE, Job, Outcome, probe_timeout, run_children
from crosscard.cards.mask import HIERARCHIES, HIERARCHY, MASK, is_composite, mask_order, read_mask
from crosscard.cards.selector import SELECTOR, read_selector
from crosscard.errors import UsageError

_SECOND_TRY_SECONDS = 5.0
_FEWEST_TO_TRY = 4
"""Mask numbers, as tiles and the GPUs of WSL are not on the PCI bus."""

_Tiles = dict[str, list[Card]]
"""The tiles of each whole GPU, by its UUID."""


def list_cards(env: Mapping[str, str], python: str) -> tuple[list[Card], list[Problem]]:
    mask = env.get(MASK)
    whole, *masked = _ask([None] if mask is None else [None, mask], env, python)
    listed, tiles = _parse(whole)
    if _broke(whole):
        cards, problem = _one_by_one(env, python), _failure(whole, "with every card visible")
        if not cards and (present := sysfs.intel_gpus()):
            problem = replace(problem, text=f"{problem.text} The kernel has Intel GPUs at {', '.join(present)}.")
        return cards, [problem]
    problems = _unseen(listed, whole)
    if not listed:
        return [], problems

    if env.get(HIERARCHY, "FLAT") not in HIERARCHIES:
        text = f"{HIERARCHY}={env[HIERARCHY]!r} is ignored. The runtime knows {', '.join(HIERARCHIES)}."
        problems.append(Problem("misleading-mask", text))
    ordered = _ask_order(mask_order(listed, env), env, python)
    reading = read_mask(mask, [len(tiles[card.uuid]) or 1 for card in ordered], is_composite(listed, env))
    problems += [Problem("misleading-mask", text) for text in reading.warnings]
    expected = {(ordered[n] if t is None else tiles[ordered[n].uuid][t]).uuid for n, t in reading.shown}
    seen, seen_tiles = _parse(masked[0]) if masked else (listed, tiles)
    if masked and _broke(masked[0]):
        problems += [] if reading.fatal else [_failure(masked[0], f"with {MASK}={mask!r}")]
    elif {card.uuid for card in seen} != expected:
        shown = ", ".join(card.pci or card.uuid for card in seen) or "nothing"
        text = f"{MASK}={mask!r} shows {shown}, which is not what Intel's rules predict. The driver's answer is used."
        problems.append(Problem("misleading-mask", text))

    selection = read_selector(env.get(SELECTOR), [len(seen_tiles[card.uuid]) or 1 for card in seen])
    problems += [Problem("bad-selector" if selection.fatal else "misleading-mask", w) for w in selection.warnings]
    visible = [seen[at] if tile is None else seen_tiles[seen[at].uuid][tile] for at, tile in selection.shown]
    return _number(ordered, tiles, visible), problems


def changes_to_show(cards: Sequence[Card], env: Mapping[str, str]) -> dict[str, str | None]:
    if len(used_by_torch(cards)) < len(cards):
        raise UsageError(
            f"One torch process cannot use {' and '.join(map(str, cards))} together: it takes one product family, "
            "and no integrated GPU beside a discrete one. Give them to different roles, with --layout mask."
        )
    entries = [card.mask_entry for card in sorted(cards, key=lambda card: (card.card, card.tile or 0))]
    changes: dict[str, str | None] = {MASK: ",".join(entries)}
    gpus = [entry.split(".")[0] for entry in entries]
    if len(set(gpus)) < len(gpus):
        # A mask joins the tiles of one GPU into one device, and only a selector parts them again.
        terms = [f"{at}.*" if gpus.count(gpu) > 1 else str(at) for at, gpu in enumerate(dict.fromkeys(gpus))]
        changes[SELECTOR] = "level_zero:" + ",".join(terms)
    elif read_selector(env.get(SELECTOR), []).numbered:
        changes[SELECTOR] = None
    return changes


def used_by_torch(cards: Sequence[Card]) -> list[Card]:
    """torch takes the first family with a discrete GPU, and integrated GPUs only where there is none."""
    candidates = [card for card in cards if not card.integrated] or cards
    return [card for card in candidates if card.family == candidates[0].family]


def _ask(masks: Sequence[str | None], env: Mapping[str, str], python: str) -> list[Outcome]:
    unmasked = {name: value for name, value in env.items() if name != MASK}
    envs = [unmasked if mask is None else unmasked | {MASK: mask} for mask in masks]
    return run_children([Job("cards.level_zero:list_devices", e, python=python) for e in envs], probe_timeout(env))


def _parse(outcome: Outcome) -> tuple[list[Card], _Tiles]:
    cards: list[Card] = []
    tiles: _Tiles = {}
    for fields in outcome.value or ():
        cards.append(Card(0, **{name: value for name, value in fields.items() if name != "tiles"}))
        tiles[cards[-1].uuid] = [Card(0, **tile) for tile in fields["tiles"]]
    # In a flat hierarchy the tiles are devices in their own right, and only a shared address gives them away.
    addresses = [card.pci for card in cards]
    for at, card in enumerate(cards):
        if card.pci and addresses.count(card.pci) > 1:
            cards[at] = replace(card, tile=addresses[:at].count(card.pci))
    return cards, tiles


def _ask_order(ordered: list[Card], env: Mapping[str, str], python: str) -> list[Card]:
    """Has the driver say which card each mask number means. Keeps `ordered` if its answers do not add up."""
    if len(ordered) == 1:
        return ordered
    answers = [_parse(outcome)[0] for outcome in _ask([str(n) for n in range(len(ordered))], env, python)]
    uuids = [cards[0].uuid for cards in answers if len(cards) == 1]
    if sorted(uuids) != sorted(card.uuid for card in ordered):
        return ordered
    return sorted(ordered, key=lambda card: uuids.index(card.uuid))


def _number(ordered: Sequence[Card], tiles: _Tiles, visible: Sequence[Card]) -> list[Card]:
    indices = {uuid: at for at, uuid in enumerate(dict.fromkeys(c.uuid for c in [*used_by_torch(visible), *visible]))}
    cards = []
    for number, gpu in enumerate(ordered):
        entries = [(gpu, str(number))]
        if any(tile.uuid in indices for tile in tiles[gpu.uuid]):
            parts = [(tile, f"{number}.{tile.tile}") for tile in tiles[gpu.uuid]]
            entries = entries + parts if gpu.uuid in indices else parts
        cards += [replace(card, card=number, mask_entry=entry, index=indices.get(card.uuid)) for card, entry in entries]
    return [sysfs.with_kernel_facts(card) for card in cards]


def _one_by_one(env: Mapping[str, str], python: str) -> list[Card]:
    """The cards within the mask, if each works alone: a driver may break only on a pair, or on a card beyond it."""
    count = max(len(sysfs.intel_gpus()), _FEWEST_TO_TRY)
    entries = [(n, str(n) if t is None else f"{n}.{t}") for n, t in read_mask(env.get(MASK), [2] * count, True).shown]
    hurried = {**env, TIMEOUT_VARIABLE: str(min(probe_timeout(env), _SECOND_TRY_SECONDS))}
    outcomes = _ask([entry for _, entry in entries], hurried, python)
    if any(map(_broke, outcomes)):
        return []
    found = [
        replace(sysfs.with_kernel_facts(card), card=number, mask_entry=entry)
        for (number, entry), outcome in zip(entries, outcomes, strict=True)
        for card in _parse(outcome)[0]
    ]
    found.sort(key=lambda card: card.integrated)
    shown = [at for at, _ in read_selector(env.get(SELECTOR), [1] * len(found)).shown]
    return [replace(card, index=shown.index(at) if at in shown else None) for at, card in enumerate(found)]


def _broke(outcome: Outcome) -> bool:
    return outcome.status in ("hang", "crash")


def _failure(outcome: Outcome, when: str) -> Problem:
    text = f"Listing Intel cards {when}: {outcome.detail}."
    return Problem("driver-hang" if outcome.status == "hang" else "driver-crash", text)


def _unseen(listed: Sequence[Card], whole: Outcome) -> list[Problem]:
    if any(card.pci is None for card in listed):
        return []
    if whole.error == "OSError":
        otherwise = f"the Level Zero loader is missing ({whole.detail}). Install libze1"
    else:
        otherwise = f"{whole.detail or 'the runtime does not list it'}. Install or update libze-intel-gpu1"
    missing = [pci for pci in sysfs.intel_gpus() if pci not in {card.pci for card in listed}]
    # Many desktops have an integrated GPU that only drives a display. It is named only where no card is listed.
    wanted = [pci for pci in missing if not sysfs.is_integrated(pci)] or ([] if listed else missing)
    return [
        Problem(
            "no-device",
            f"The runtime cannot see the Intel GPU at {pci}: {sysfs.why_unseen(pci) or otherwise}.",
            minor=sysfs.is_integrated(pci),
        )
        for pci in wanted
    ]
