"""Gathers what a plan needs to know about this host, so that planning itself touches nothing."""

import os
import secrets
import tempfile
from collections.abc import Mapping, Sequence

import msgspec

from crosscard import cards
from crosscard.cards import Card, Inventory, apply_changes, nvidia, sysfs
from crosscard.cards.mask import HIERARCHY, MASK, read_mask
from crosscard.cards.selector import SELECTOR, read_selector
from crosscard.placement.names import Device
from crosscard.placement.request import Request
from crosscard.placement.sglang_command import SglangInstall, find_sglang
from crosscard.placement.vllm_install import VllmInstall, find_vllm

_ASSUMED_CARDS = 64
# A socket's path holds 107 bytes, and schedulers set long values of TMPDIR.
_LONGEST_TEMPORARY_FOLDER = 60


class Host(msgspec.Struct, frozen=True):
    """`inventory` is None on the CPU, where `cpu_env` applies. `folder` is a private path that is not yet made.

    `new_key` is a random one, for a server that needs a key and was given none.
    """

    environ: Mapping[str, str]
    inventory: Inventory | None
    folder: str
    vllm: Mapping[str, VllmInstall | None] = {}
    cpu_env: Mapping[str, str] = {}
    notes: tuple[str, ...] = ()
    sglang: Mapping[str, SglangInstall | None] = {}
    new_key: str = msgspec.field(default_factory=secrets.token_hex)

    @property
    def device(self) -> Device:
        return Device(self.inventory.device) if self.inventory else Device.CPU

    def cards(self, indices: Sequence[int]) -> tuple[Card, ...]:
        return tuple(self.inventory.visible[index] for index in indices) if self.inventory else ()

    def describe(self, indices: Sequence[int]) -> str:
        """The cards at `indices`, with both numbers that `crosscard devices` shows."""
        if self.inventory is None or not indices:
            return "the CPU"
        each = (f"{card.card} ({self.device}:{card.index}, {card.name})" for card in self.cards(indices))
        return f"card(s) {', '.join(each)}"


def inspect_host(request: Request, device: Device, environ: Mapping[str, str], dry_run: bool) -> Host:
    inventory, notes = cards.inventory_for(device.value, environ), []
    if device == Device.AUTO and inventory is None:
        notes.append("found no GPU, so the roles run on the CPU")
        if any(role.vllm for role in request.roles):
            notes.append("vLLM may not start without a card; to use the CPU, add --device cpu")
    if inventory is not None:
        notes += [problem.text for problem in inventory.problems]
        if dry_run and not inventory.cards:
            notes.append(f"found no {inventory.device} card; planning for a host that has those named")
            inventory = _assume_cards(inventory.device, environ, 1 + max(role.cards[-1] for role in request.on_cards))

    installs = {
        role.name: find_vllm(
            role.command.argv, role.vllm.program, apply_changes(environ, role.command.env), not dry_run
        )
        for role in request.roles
        if role.vllm
    }
    sglang = {
        role.name: find_sglang(
            role.command.argv, role.sglang.program, apply_changes(environ, role.command.env), not dry_run
        )
        for role in request.roles
        if role.sglang
    }
    # Only when asked: where a card has merely gone missing, vLLM's own complaint is the useful one.
    cpu_env = _hide_cards() | ({"VLLM_TARGET_DEVICE": "cpu"} if device == Device.CPU else {})
    return Host(environ, inventory, _private_folder(), installs, cpu_env, tuple(notes), sglang)


def _assume_cards(device: cards.Device, environ: Mapping[str, str], needed: int) -> Inventory:
    """An inventory of like cards, within the environment's own mask and selector."""
    if device == "cuda":
        listed = environ.get(nvidia.VISIBLE, ",".join(map(str, range(needed))))
        entries = [entry for entry in listed.replace(" ", "").split(",") if entry not in ("", "-1")]
    else:
        composite = environ.get(HIERARCHY, "COMPOSITE") == "COMPOSITE"
        masked = read_mask(environ.get(MASK), [2] * max(needed, _ASSUMED_CARDS), composite).shown
        selected = read_selector(environ.get(SELECTOR), [1] * len(masked)).shown
        entries = [".".join(str(part) for part in masked[at] if part is not None) for at, _ in selected]
    assumed = (
        Card(int(entry) if entry.isdecimal() else at, "assumed", entry, device=device, index=at, mask_entry=entry)
        for at, entry in enumerate(entries)
    )
    return Inventory(device, tuple(assumed), env=environ)


def _hide_cards() -> dict[str, str]:
    """Asks no driver, as a broken one may be the reason for choosing the CPU."""
    changes = {}
    if os.path.exists("/dev/nvidiactl"):
        changes[nvidia.VISIBLE] = ""
    if sysfs.intel_gpus():
        changes[SELECTOR] = "!level_zero:*"
    return changes


def _private_folder() -> str:
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _LONGEST_TEMPORARY_FOLDER:
        parent = "/tmp"
    return os.path.join(parent, f"crosscard-{secrets.token_hex(6)}")
