"""Pins memory that torch did not allocate, so that a card copies to and from it directly."""

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any

import torch

Unpin = Callable[[], object]

_ZE_INIT_FLAG_GPU_ONLY = 1
_ZEL_HANDLE_DRIVER = 0
_IMPORT = ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_RELEASE = ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_void_p, ctypes.c_void_p)


def pin(memory: torch.Tensor, device: torch.device) -> Unpin | None:
    """The call that undoes the pinning, or None if the driver refused."""
    if device.type == "xpu":
        return _import_into_level_zero(memory.data_ptr(), memory.nbytes)
    runtime: Any = torch.cuda.cudart()
    address = memory.data_ptr()
    if int(runtime.cudaHostRegister(address, memory.nbytes, 0)) == 0:
        return lambda: runtime.cudaHostUnregister(address)
    # The refusal stays as CUDA's last error until a launch reports it; let that be ours, not the trainer's.
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=device)
    return None


def _import_into_level_zero(address: int, size: int) -> Unpin | None:
    """Import the range into each Intel driver, as SYCL's `prepare_for_device_copy` does, but keep the result."""
    try:
        loader = ctypes.CDLL("libze_loader.so.1")
        lookup, translate = loader.zeDriverGetExtensionFunctionAddress, loader.zelLoaderTranslateHandle
    except (OSError, AttributeError):  # no loader, or a very old one
        return None
    count = ctypes.c_uint32()
    if loader.zeInit(_ZE_INIT_FLAG_GPU_ONLY) or loader.zeDriverGet(ctypes.byref(count), None):
        return None
    drivers = (ctypes.c_void_p * count.value)()
    if loader.zeDriverGet(ctypes.byref(count), drivers):
        return None
    releases = []
    for driver in map(ctypes.c_void_p, drivers[: count.value]):
        take, release, native = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
        failed = (
            lookup(driver, b"zexDriverImportExternalPointer", ctypes.byref(take))
            or lookup(driver, b"zexDriverReleaseImportedPointer", ctypes.byref(release))
            # An extension bypasses the loader, so it needs the driver's own handle.
            or translate(_ZEL_HANDLE_DRIVER, driver, ctypes.byref(native))
        )
        if not failed and take.value and release.value and _IMPORT(take.value)(native, address, size) == 0:
            releases.append((_RELEASE(release.value), native))
    return (lambda: [release(native, address) for release, native in releases]) if releases else None
