"""Calls into the Level Zero loader. For child processes only: any call may hang or crash."""

import contextlib
import ctypes
import os
from ctypes import byref, c_uint32, c_void_p
from typing import Any
from uuid import UUID

from crosscard.cards import ze_types as ze
from crosscard.cards.child_main import step

_LOADER = "libze_loader.so.1"
_INTEL = 0x8086
_FIRST_DRIVER_VERSION = 0x01030000
"""Intel's `driverVersion` is this plus the build number."""


class LevelZeroError(Exception):
    """A Level Zero call that failed, with its result code."""

    def __init__(self, function: str, code: int) -> None:
        self.code = code
        name = ze.Result(code).name if code in list(ze.Result) else f"{code:#x}"
        super().__init__(f"{function} returned {name}")


class LevelZero:
    """The Level Zero loader, initialised and called through ctypes."""

    def __init__(self) -> None:
        step(f"loading {_LOADER}")
        self._library = ctypes.CDLL(_LOADER)
        self.call("zeInit", ze.ZE_INIT_FLAG_GPU_ONLY)

    def call(self, function: str, *arguments: object) -> None:
        if not hasattr(self._library, function):
            raise LevelZeroError(function, ze.Result.ZE_RESULT_ERROR_UNSUPPORTED_FEATURE)
        step(function)
        if code := getattr(self._library, function)(*arguments):
            raise LevelZeroError(function, code & 0xFFFFFFFF)

    def create(self, function: str, *arguments: object) -> c_void_p:
        """Calls a function whose last parameter receives a handle or a pointer."""
        handle = c_void_p()
        self.call(function, *arguments, byref(handle))
        return handle

    def handles(self, function: str, *arguments: object) -> list[c_void_p]:
        """Calls a function that is asked first for a count, then for that many handles."""
        count = c_uint32()
        self.call(function, *arguments, byref(count), None)
        found = (c_void_p * count.value)()
        if count.value:
            self.call(function, *arguments, byref(count), found)
        return [c_void_p(handle) for handle in found[: count.value]]

    def properties(self, device: c_void_p) -> ze.ze_device_properties_t:
        properties = ze.ze_device_properties_t()
        self.call("zeDeviceGetProperties", device, byref(properties))
        return properties

    def uuid(self, device: c_void_p) -> str:
        return str(UUID(bytes=bytes(self.properties(device).uuid)))

    def gpus(self) -> list[tuple[c_void_p, list[c_void_p]]]:
        """Each driver handle with its Intel GPUs. An NPU has a Level Zero driver too."""
        found = []
        for driver in self.handles("zeDriverGet"):
            devices = [(device, self.properties(device)) for device in self.handles("zeDeviceGet", driver)]
            found.append((driver, [d for d, p in devices if (p.type, p.vendorId) == (ze.ZE_DEVICE_TYPE_GPU, _INTEL)]))
        return found


def list_devices() -> list[dict[str, Any]]:
    """What this process sees, in the driver's order: the fields of a `Card`, and `tiles` with theirs."""
    api = LevelZero()
    listed = []
    for family, (driver, devices) in enumerate(api.gpus()):
        shared = {"family": family, "driver_build": _build(api, driver)}
        for device in devices:
            fields = shared | _describe(api, device)
            tiles = []
            with contextlib.suppress(LevelZeroError):
                for tile in api.handles("zeDeviceGetSubDevices", device):
                    tiles.append(fields | _describe(api, tile) | {"tile": api.properties(tile).subdeviceId})
            listed.append(fields | {"tiles": tiles})
    return listed


def free_memory() -> dict[str, int]:
    """Free bytes by PCI address; for a GPU of several tiles, those of the fullest."""
    # Sysman starts in one of two ways, which exclude each other. Battlemage has only the newer, old loaders the older.
    separate = hasattr(ctypes.CDLL(_LOADER), "zesInit")
    os.environ["ZES_ENABLE_SYSMAN"] = "0" if separate else "1"
    api = LevelZero()
    devices = [device for _, found in api.gpus() for device in found]
    try:
        return _free_by_sysman(api, devices, separate)
    except LevelZeroError:  # An old loader over a new driver has neither way.
        return _usable(api, devices)


def _free_by_sysman(api: LevelZero, devices: list[c_void_p], separate: bool) -> dict[str, int]:
    if separate:
        api.call("zesInit", 0)
        devices = [device for driver in api.handles("zesDriverGet") for device in api.handles("zesDeviceGet", driver)]
    free: dict[str, int] = {}
    for device in devices:
        pci = ze.zes_pci_properties_t()
        api.call("zesDevicePciGetProperties", device, byref(pci))
        for module in api.handles("zesDeviceEnumMemoryModules", device):
            state = ze.zes_mem_state_t()
            api.call("zesMemoryGetState", module, byref(state))
            free[str(pci.address)] = min(state.free, free.get(str(pci.address), state.free))
    return free


def _usable(api: LevelZero, devices: list[c_void_p]) -> dict[str, int]:
    free: dict[str, int] = {}
    for device in devices:
        usable = ze.ze_device_usablemem_size_ext_properties_t()
        api.call("zeDeviceGetProperties", device, byref(ze.ze_device_properties_t(pNext=ctypes.addressof(usable))))
        # A driver without this extension leaves the 0, which vLLM takes for a full card.
        if (size := usable.currUsableMemSize) and (pci := _describe(api, device).get("pci")):
            free[pci] = min(size, free.get(pci, size))
    return free


def _build(api: LevelZero, driver: c_void_p) -> str | None:
    properties = ze.ze_driver_properties_t()
    with contextlib.suppress(LevelZeroError):
        api.call("zeDriverGetProperties", driver, byref(properties))
    build = properties.driverVersion - _FIRST_DRIVER_VERSION
    return str(build) if build > 0 else None


def _describe(api: LevelZero, device: c_void_p) -> dict[str, Any]:
    properties = api.properties(device)
    fields: dict[str, Any] = {
        "name": properties.name.decode(errors="replace").strip() or "unknown",
        "uuid": api.uuid(device),
        "integrated": bool(properties.flags & ze.ZE_DEVICE_PROPERTY_FLAG_INTEGRATED),
    }
    with contextlib.suppress(LevelZeroError):
        pci = ze.ze_pci_ext_properties_t()
        api.call("zeDevicePciGetPropertiesExt", device, byref(pci))
        fields["pci"] = str(pci.address)
        fields["pcie_generation"] = pci.maxSpeed.genVersion if pci.maxSpeed.genVersion > 0 else None
        fields["pcie_lanes"] = pci.maxSpeed.width if pci.maxSpeed.width > 0 else None
    with contextlib.suppress(LevelZeroError):
        count = c_uint32()
        api.call("zeDeviceGetMemoryProperties", device, byref(count), None)
        kind = ze.ze_device_memory_properties_t
        memories = (kind * count.value)(*(kind() for _ in range(count.value)))
        api.call("zeDeviceGetMemoryProperties", device, byref(count), memories)
        fields["memory_bytes"] = sum(memory.totalSize for memory in memories) or None
    return fields
