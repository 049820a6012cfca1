"""The ring: slots of host memory in a memfd, which has no name to leave behind and no /dev/shm limit."""

import ctypes
import fcntl
import mmap
import os

import torch

from crosscard.errors import ProtocolError, ResourceError
from crosscard.link.descriptors import blame_descriptors
from crosscard.sync.format.frames import SLOT_BYTES, SLOTS
from crosscard.sync.host_memory import available_host_memory

RING_BYTES = SLOTS * SLOT_BYTES
# Linux's own values: conda's Python is built against a glibc so old that `os` and `fcntl` know nothing of memfds.
_MFD_FLAGS = 1 | 2  # MFD_CLOEXEC | MFD_ALLOW_SEALING
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_SEALS = 1 | 2 | 4  # F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW


def create_ring() -> int:
    """A descriptor of a new ring. Its pages are reserved now, as a shortage later would be a SIGBUS."""
    shortage = f"The ring needs {RING_BYTES >> 20} MiB of host memory"
    step = "Free some, or raise this process's or container's limit."
    if (available := available_host_memory()) < RING_BYTES:
        raise ResourceError(f"{shortage}, and {available >> 20} MiB are available. {step}")
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"crosscard-ring", _MFD_FLAGS)
    if descriptor < 0:
        refusal = OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        blame_descriptors(refusal)
        raise ResourceError(f"{shortage}, which the kernel refused: {refusal.strerror}. {step}")
    try:
        os.posix_fallocate(descriptor, 0, RING_BYTES)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _SEALS)
    except OSError as error:
        os.close(descriptor)
        raise ResourceError(f"{shortage}, which the kernel refused: {error.strerror}. {step}") from None
    return descriptor


def map_ring(descriptor: int | None) -> torch.Tensor:
    """The ring's bytes, mapped for as long as a view of them lives."""
    if descriptor is None or os.fstat(descriptor).st_size != RING_BYTES or not _is_sealed(descriptor):
        raise ProtocolError(f"The sender passed no sealed ring of {RING_BYTES} bytes. Run the same crosscard on both.")
    try:
        memory = mmap.mmap(descriptor, RING_BYTES, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    except OSError as error:
        blame_descriptors(error)  # a mapping keeps one of its own
        raise ResourceError(
            f"Cannot map the ring's {RING_BYTES >> 20} MiB of memory: {error.strerror}. Raise `ulimit -v`."
        ) from None
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=torch.uint8)


def _is_sealed(descriptor: int) -> bool:
    try:
        return fcntl.fcntl(descriptor, _F_GET_SEALS) & _SEALS == _SEALS
    except OSError:  # not a memfd
        return False
