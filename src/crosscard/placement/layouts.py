"""The variables that put a role on its cards under each layout, and the placements that a layout cannot express."""

from crosscard.cards import Inventory, nvidia
from crosscard.cards.mask import HIERARCHY, MASK, PCI_ORDER
from crosscard.cards.selector import SELECTOR
from crosscard.errors import UsageError
from crosscard.placement.host import Host
from crosscard.placement.names import Device, Layout
from crosscard.placement.request import SERVICE, TRAINER, Request, Role, join_cards
from crosscard.placement.vllm_install import VllmInstall

OFFSET = "VLLM_XPU_DEVICE_OFFSET"
WORKER_MASKS = "CROSSCARD_WORKER_MASKS"
TRAINER_CARDS = "CROSSCARD_TRAINER_CARDS"
_SELECTING = (OFFSET, WORKER_MASKS, TRAINER_CARDS)
_USE_MASK = "Use --layout mask"


def require_cards(request: Request, host: Host) -> None:
    """Refuse cards that the environment does not show, and servers with more workers than cards."""
    if host.inventory is None:
        return
    count = len(host.inventory.visible)
    for role in request.on_cards:
        if role.cards[-1] >= count:
            share = " With --share-cards, roles can take the same one." if count and not role.cards_named else ""
            raise UsageError(
                f"{role.name} asks for {host.device}:{role.cards[-1]}, but there are {count} {host.device} card(s)"
                f"{_within_masks(host)}, counted from 0. `crosscard devices` lists them.{share}"
            )
        if role.server and role.server.workers > len(role.cards):
            raise UsageError(
                f"{role.name} starts {role.server.workers} workers, but has {len(role.cards)} card(s). "
                f"Name more in {role.cards_option}, or lower its parallel sizes."
            )


def warn_of_integrated(role: Role, host: Host) -> list[str]:
    integrated = [card.index or 0 for card in host.cards(role.cards) if card.integrated]
    if not integrated or host.inventory is None:
        return []
    warning = f"warning: {role.name} is on an integrated GPU, {host.describe(integrated)}"
    if discrete := [index for index, card in enumerate(host.inventory.visible) if not card.integrated]:
        return [f"{warning}. For a discrete card, give {role.cards_option} an index from {join_cards(discrete)}"]
    if any(not card.integrated for card in host.inventory.cards):
        return [f"{warning}. The host has discrete cards, but none{_within_masks(host)}"]
    return [warning]


def _within_masks(host: Host) -> str:
    masks = (MASK, SELECTOR) if host.device == Device.XPU else (nvidia.VISIBLE,)
    within = " and ".join(f"{name}={host.environ[name]}" for name in masks if name in host.environ)
    return within and f" within {within}"


def layout_of(role: Role, layout: Layout) -> Layout:
    """Only a mask can place a service whose program we do not know."""
    return Layout.MASK if role.kind == SERVICE and not (role.server and role.cards) else layout


def place(role: Role, layout: Layout, host: Host) -> dict[str, str | None]:
    """The changes to the environment that put `role` on its cards."""
    layout = layout_of(role, layout)
    if layout == Layout.INDEX:
        _require_indexable(role)
    if host.inventory is None:
        return dict(host.cpu_env)
    changes: dict[str, str | None]
    if not role.cards:  # or it would take the first, which is the trainer's
        changes = {SELECTOR: "!level_zero:*"} if host.device == Device.XPU else {nvidia.VISIBLE: ""}
    elif layout == Layout.INDEX:
        changes = _by_index(role, host.inventory, host.vllm.get(role.name))
    elif layout == Layout.WORKER_MASK:
        changes = _by_worker_mask(role, host.inventory)
    else:
        changes = host.inventory.show(role.cards)
    # One left in the shell from an earlier run would move the role off its cards.
    changes = {name: None for name in _SELECTING if name in host.environ} | changes
    _refuse_own_placement(role, host, changes)
    return changes


def placing_flags(role: Role, layout: Layout, host: Host) -> list[str]:
    """The flags that `place` needs beside its variables."""
    by_index = role.sglang and layout_of(role, layout) == Layout.INDEX and host.device == Device.XPU
    return ["--base-gpu-id", str(role.cards[0])] if by_index else []


def _require_indexable(role: Role) -> None:
    first = 0 if role.name == TRAINER else role.cards[0]
    if role.cards != tuple(range(first, first + len(role.cards))):
        rule = "start at index 0, with no gap" if role.name == TRAINER else "be consecutive"
        raise UsageError(
            f"Under layout index, the cards of {role.name} must {rule}, but their indices are "
            f"{join_cards(role.cards)}. {_USE_MASK}, or choose other cards."
        )


def _by_index(role: Role, inventory: Inventory, install: VllmInstall | None) -> dict[str, str | None]:
    together = len(inventory.together)
    if role.cards[-1] >= together:
        raise UsageError(
            f"Under layout index, {role.name} cannot reach {inventory.device}:{role.cards[-1]}: torch uses one "
            f"product family, which here is the first {together} card(s). {_USE_MASK}."
        )
    if role.name == TRAINER:
        return {TRAINER_CARDS: str(len(role.cards))}
    if inventory.device == "cuda":
        # CUDA's mask reorders, so any server can see every card and still find its own first.
        return inventory.show([*role.cards, *(card for card in range(together) if card not in role.cards)])
    if role.sglang:
        if "use-ray" in role.sglang.flags and role.cards[0] > 0:
            raise UsageError(f"Under layout index, {role.name} cannot use Ray, which picks cards itself. {_USE_MASK}.")
        return {}  # see `placing_flags`
    if role.vllm and role.vllm.number("data-parallel-rank", 0, least=0) > 0:
        raise UsageError(f"Under layout index, --data-parallel-rank would move {role.name} off its cards. {_USE_MASK}.")
    if role.vllm and role.cards[0] > 0:
        if role.vllm.uses_ray:
            raise UsageError(f"Under layout index, {role.name} cannot use Ray, which picks cards itself. {_USE_MASK}.")
        if install and install.release < (0, 22) and role.vllm.number("data-parallel-size", 1) > 1:
            raise UsageError(
                f"vLLM {install.version} masks each data-parallel engine itself, which layout index cannot undo. "
                f"{_USE_MASK}."
            )
    return {OFFSET: str(role.cards[0])}


def _by_worker_mask(role: Role, inventory: Inventory) -> dict[str, str | None]:
    if inventory.device != "xpu":
        raise UsageError(f"Layout worker-mask is for Intel cards, and these are {inventory.device}. {_USE_MASK}.")
    if role.name == TRAINER or len(role.cards) == 1:
        return inventory.show(role.cards)
    if role.sglang:
        raise UsageError(f"Layout worker-mask cannot mask SGLang's workers. {_USE_MASK}, or give {role.name} one card.")
    if role.vllm and role.vllm.uses_ray:
        raise UsageError(f"Layout worker-mask cannot mask Ray's workers. {_USE_MASK}, or drop Ray from {role.name}.")
    # vLLM's front end starts the driver too, so it gets one card, like the workers.
    masks = join_cards([inventory.visible[card].mask_entry for card in role.cards])
    return inventory.show(role.cards[:1]) | {WORKER_MASKS: masks}


def _refuse_own_placement(role: Role, host: Host, changes: dict[str, str | None]) -> None:
    option = role.cards_option
    if role.vllm and "device-ids" in role.vllm.flags:
        raise UsageError(f"The command of {role.name} has --device-ids. Drop it, and name the cards with {option}.")
    for flag, default in (("base-gpu-id", 0), ("gpu-id-step", 1)):
        if role.sglang and role.sglang.number(flag, default, least=0) != default:
            raise UsageError(f"The command of {role.name} has --{flag}. Drop it, and name the cards with {option}.")
    numbering = (MASK, SELECTOR, HIERARCHY, PCI_ORDER) if host.device == Device.XPU else (nvidia.VISIBLE,)
    for name in (*numbering, *_SELECTING):
        planned = changes.get(name, host.environ.get(name))
        typed = role.command.env.get(name, planned)
        hides_nothing = planned is None and typed in ("level_zero:gpu", "level_zero:*")
        if typed != planned and not hides_nothing:
            raise UsageError(
                f"The command of {role.name} sets {name}={typed or ''}, which could move it off "
                f"{host.describe(role.cards)}. Drop that and use {option}, or set it in front of `crosscard run`, "
                "so that it holds for every role."
            )
