"""Measures whether host RAM is spent in step with card memory."""

import re
import statistics
from collections.abc import Callable
from pathlib import Path

_STEPS = 7
_MIRRORED = 0.5


def measure(allocate: Callable[[], object], size: int) -> dict[str, str]:
    """Calls `allocate`, which takes `size` bytes of a card, several times. The median ignores other programs."""
    kept, shares = [], []
    for _ in range(_STEPS):
        available, resident = _usage()
        kept.append(allocate())
        available_after, resident_after = _usage()
        # Pages that the kernel driver pins are charged to no process, and show only in the host's total.
        shares.append(max(available - available_after, resident_after - resident, 0) / size)
    share = statistics.median(shares)
    detail = f"host RAM grew by {share:.0%} of the {_STEPS * size >> 20} MiB taken on the card"
    return {"status": "fail" if share > _MIRRORED else "pass", "detail": detail}


def _usage() -> tuple[int, int]:
    return _kernel_bytes("/proc/meminfo", "MemAvailable"), _kernel_bytes("/proc/self/status", "VmRSS")


def _kernel_bytes(path: str, name: str) -> int:
    match = re.search(rf"^{name}:\s+(\d+) kB", Path(path).read_text(), re.MULTILINE)
    if match is None:
        raise LookupError(f"{path} has no {name}")
    return int(match[1]) << 10
