"""Probes through Level Zero alone, doing what the SYCL runtime does for torch."""

import ctypes
import random
import re
from ctypes import byref, c_size_t, c_uint8, c_void_p
from pathlib import Path

from crosscard.cards import ze_types as ze
from crosscard.cards.level_zero import LevelZero, LevelZeroError
from crosscard.doctor.probes import FIRST_ALLOCATION, PEER, Unavailable, host_ram

_CONTROL_BYTES = 8 << 20
"""The driver makes copies of up to 4 MiB with the CPU, which would not try the card."""


class _Context:
    """One context over the cards `shown`, which are UUIDs in index order."""

    def __init__(self, shown: list[str]) -> None:
        self.api = api = LevelZero()
        found = {api.uuid(device): (driver, device) for driver, devices in api.gpus() for device in devices}
        if not found.keys() >= set(shown):  # A selector can show the tiles of a composite device.
            for driver, device in list(found.values()):
                found |= {api.uuid(tile): (driver, tile) for tile in api.handles("zeDeviceGetSubDevices", device)}
        if not found.keys() >= set(shown):
            raise LookupError("the driver shows other cards than those that the mask was meant to show")
        self.devices = [found[uuid][1] for uuid in shown]
        self.handle = api.create("zeContextCreate", found[shown[0]][0], byref(ze.ze_context_desc_t()))

    def reaches(self, index: int, owner: int) -> bool:
        answer = c_uint8()
        self.api.call("zeDeviceCanAccessPeer", self.devices[index], self.devices[owner], byref(answer))
        return bool(answer.value)

    def allocate(self, index: int, size: int) -> c_void_p:
        """Card memory, made resident on its own card and on every peer that claims access to it."""
        description, length = ze.ze_device_mem_alloc_desc_t(), c_size_t(size)
        pointer = self.api.create(
            "zeMemAllocDevice", self.handle, byref(description), length, c_size_t(0), self.devices[index]
        )
        peers = [peer for peer in range(len(self.devices)) if peer != index and self.reaches(peer, index)]
        for user in (index, *peers):
            try:
                self.api.call("zeContextMakeMemoryResident", self.handle, self.devices[user], pointer, length)
            except LevelZeroError as error:
                place = "its own card" if user == index else PEER
                raise LevelZeroError(f"zeContextMakeMemoryResident on {place}", error.code) from error
        return pointer

    def copy(self, index: int, target: object, source: object, size: int) -> None:
        queue = ze.ze_command_queue_desc_t(mode=ze.ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS)
        commands = self.api.create("zeCommandListCreateImmediate", self.handle, self.devices[index], byref(queue))
        self.api.call("zeCommandListAppendMemoryCopy", commands, target, source, c_size_t(size), None, 0, None)


def allocate(shown: list[str], index: int) -> dict[str, str]:
    """Also copies to the card and back. That is the control for `copy_to_peer`, which runs only where this passed."""
    context = _Context(shown)
    context.allocate(index, FIRST_ALLOCATION)
    sent, back = random.Random(index).randbytes(_CONTROL_BYTES), ctypes.create_string_buffer(_CONTROL_BYTES)
    memory = context.allocate(index, _CONTROL_BYTES)
    context.copy(index, memory, sent, _CONTROL_BYTES)
    context.copy(index, back, memory, _CONTROL_BYTES)
    return _compare(back.raw, sent, "after a copy to the card and back")


def watch_host_ram(shown: list[str], index: int, size: int) -> dict[str, str]:
    context = _Context(shown)
    return host_ram.measure(lambda: context.allocate(index, size), size)


def copy_to_peer(shown: list[str], index: int, peer: int, size: int) -> dict[str, str]:
    context = _Context(shown)
    if not context.reaches(index, peer):
        raise Unavailable("the driver claims no peer access, so copies go through the host")
    sent, back = random.Random(index).randbytes(size), ctypes.create_string_buffer(size)
    ours, theirs = context.allocate(index, size), context.allocate(peer, size)
    context.copy(index, ours, sent, size)
    context.copy(index, theirs, ours, size)
    context.copy(peer, back, theirs, size)
    return _compare(back.raw, sent, "though the driver claims peer access")


def _compare(arrived: bytes, sent: bytes, context: str) -> dict[str, str]:
    if arrived == sent:
        return {"status": "pass"}
    difference = int.from_bytes(sent, "little") ^ int.from_bytes(arrived, "little")  # There may be no NumPy.
    wrong = len(sent) - difference.to_bytes(len(sent), "little").count(0)
    return {"status": "fail", "detail": f"{wrong} of {len(sent)} bytes arrived wrong, {context}"}


def libraries() -> dict[str, str]:
    """The version in the file name of each Level Zero library that gets loaded."""
    LevelZero()
    maps = Path("/proc/self/maps").read_text(errors="replace")
    return dict(re.findall(r"/(libze_loader|libze_intel_gpu|libigdgmm)\.so\.([0-9.+]+)", maps))
