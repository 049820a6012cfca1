"""Calls into NVIDIA's libraries. For child processes only: any call may hang or crash."""

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any
from uuid import UUID

import pynvml

from crosscard.cards.child_main import step


def list_devices() -> list[dict[str, Any]]:
    """Every GPU in PCI order, as the fields of a `Card`. A GPU in MIG mode is listed as its instances."""
    step("nvmlInit")
    pynvml.nvmlInit()
    step("NVML's device queries")
    driver = _maybe(pynvml.nvmlSystemGetDriverVersion)
    listed: list[dict[str, Any]] = []
    for number in range(pynvml.nvmlDeviceGetCount()):
        gpu = _maybe(pynvml.nvmlDeviceGetHandleByIndex, number)
        if gpu is None:  # No permission for it, so CUDA gives it no number either.
            continue
        pci = _maybe(pynvml.nvmlDeviceGetPciInfo, gpu)
        shared = {
            "card": listed[-1]["card"] + 1 if listed else 0,
            "pci": None if pci is None else _address(pci),
            "pcie_generation": _maybe(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, gpu) or None,
            "pcie_lanes": _maybe(pynvml.nvmlDeviceGetCurrPcieLinkWidth, gpu) or None,
            "driver_build": driver,
        }
        parts: list[tuple[int | None, Any]] = list(enumerate(_instances(gpu)))
        for tile, handle in parts or [(None, gpu)]:
            memory = _maybe(pynvml.nvmlDeviceGetMemoryInfo, handle)
            own = {
                "name": _maybe(pynvml.nvmlDeviceGetName, handle) or "unknown",
                "uuid": _maybe(pynvml.nvmlDeviceGetUUID, handle) or f"unknown-{len(listed)}",
                "memory_bytes": None if memory is None else memory.total,
            }
            listed.append(shared | own | {"tile": tile})
    return listed


def free_memory() -> dict[str, int]:
    """Free bytes by PCI address."""
    step("nvmlInit")
    pynvml.nvmlInit()
    gpus = [pynvml.nvmlDeviceGetHandleByIndex(number) for number in range(pynvml.nvmlDeviceGetCount())]
    return {_address(pynvml.nvmlDeviceGetPciInfo(gpu)): pynvml.nvmlDeviceGetMemoryInfo(gpu).free for gpu in gpus}


def cuda_order() -> list[str]:
    """The UUIDs of the GPUs that CUDA shows this process, in its order."""
    step("cuInit")
    cuda, count, uuids = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), []
    if code := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        raise RuntimeError(f"CUDA error {code}")
    for ordinal in range(count.value):
        device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
        if code := cuda.cuDeviceGet(ctypes.byref(device), ordinal) or cuda.cuDeviceGetUuid(uuid, device):
            raise RuntimeError(f"CUDA error {code}")
        uuids.append(f"GPU-{UUID(bytes=uuid.raw)}")
    return uuids


def _address(pci: Any) -> str:
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"


def _instances(gpu: object) -> list[Any]:
    mode = _maybe(pynvml.nvmlDeviceGetMigMode, gpu)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return []
    slots = range(_maybe(pynvml.nvmlDeviceGetMaxMigDeviceCount, gpu) or 0)
    handles = [_maybe(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, slot) for slot in slots]
    return [handle for handle in handles if handle is not None]


def _maybe(function: Callable[..., Any], *arguments: object) -> Any:
    with contextlib.suppress(pynvml.NVMLError):
        return function(*arguments)
    return None
