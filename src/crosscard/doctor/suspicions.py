"""Static checks. What they find is a fault only if the probe that would show it did not pass."""

import ctypes
import errno
import filecmp
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from crosscard.cards import Card, sysfs
from crosscard.explain.findings import Finding, finding

PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
OWN_STATUS = Path("/proc/self/status")

_SUSPECT_BUILDS = range(36015, 38646)
_FIXED_KERNEL = (7, 1)
_CAP_SYS_PTRACE = 19
_SYS_PIDFD_GETFD = 438
_RUNTIME_LIBRARIES = ("libsycl.so.*", "libur_loader.so.*", "libumf.so.*", "libccl.so.*")


def suspect_driver(cards: Sequence[Card], kernel: str) -> list[Finding]:
    """Builds with the weaker peer test, over an xe kernel driver that can refuse to share memory between cards."""
    exposed = [
        card
        for card in cards
        if not card.integrated
        and int(card.driver_build or 0) in _SUSPECT_BUILDS
        and not (card.pci and sysfs.kernel_driver(card.pci) == "i915")
    ]
    release = tuple(int(part) for part in re.findall(r"[0-9]+", kernel)[:2])
    if len({card.pci or card.uuid for card in exposed}) < 2 or release >= _FIXED_KERNEL:
        return []
    text = f"Compute runtime build {exposed[0].driver_build} on Linux {kernel} is known for false out-of-memory errors."
    return [finding("suspect-driver", text)]


def ipc_exchange(env: Mapping[str, str]) -> list[Finding]:
    """What keeps oneCCL from passing memory handles between processes that were started apart."""
    mode = env.get("CCL_ZE_IPC_EXCHANGE", "pidfd")
    lines = []
    if mode == "pidfd" and (reason := _ptrace_denied()):
        lines.append(f"oneCCL's pidfd exchange needs ptrace permission, but {reason}.")
    by_path = Path(env.get("CCL_DRMFD_DEV_RENDER_DIR_PATH", sysfs.DRI / "by-path"))
    if mode != "sockets" and sysfs.DRI.is_dir() and not by_path.is_dir():
        lines.append(f"{by_path} is missing, and oneCCL's drmfd exchange needs it.")
    return [finding("ccl-ipc-exchange", *lines)] if lines else []


def shadowed_runtime(library_folder: str, env: Mapping[str, str]) -> list[Finding]:
    """Libraries on `LD_LIBRARY_PATH` that the dynamic linker would take in place of the wheel's different ones."""
    folders = [Path(folder) for folder in env.get("LD_LIBRARY_PATH", "").split(":") if folder]
    lines = []
    for pattern in _RUNTIME_LIBRARIES:
        for own in sorted(Path(library_folder).glob(pattern)):
            taken = next((folder / own.name for folder in folders if os.path.isfile(folder / own.name)), None)
            if taken and own.is_file() and os.access(taken, os.R_OK) and not filecmp.cmp(own, taken):
                lines.append(f"{taken} is on LD_LIBRARY_PATH and differs from the wheel's {own}.")
                break
    return [finding("runtime-lib-clash", *lines)] if lines else []


def _ptrace_denied() -> str | None:
    # With no such descriptor the kernel answers EBADF. Anything else is a filter, or a kernel before 5.6.
    libc = ctypes.CDLL(None, use_errno=True)
    libc.syscall(ctypes.c_long(_SYS_PIDFD_GETFD), ctypes.c_long(-1), ctypes.c_long(-1), ctypes.c_long(0))
    if ctypes.get_errno() != errno.EBADF:
        return "the pidfd_getfd system call is blocked"
    scope = int(PTRACE_SCOPE.read_text()) if PTRACE_SCOPE.exists() else 0
    held = re.search(r"CapEff:\s*([0-9a-f]+)", OWN_STATUS.read_text())
    if scope >= 3 or (scope and not (held and int(held[1], 16) >> _CAP_SYS_PTRACE & 1)):
        return f"kernel.yama.ptrace_scope is {scope}" + (" and CAP_SYS_PTRACE is not held" if scope < 3 else "")
    return None
