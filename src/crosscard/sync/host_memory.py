"""How much host memory this process can still take, within the limits of its container or batch job."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from crosscard.link.descriptors import blame_descriptors

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


class _Limit(NamedTuple):
    file: Path
    counters: tuple[str, str]
    """The lines of `memory.stat` that the kernel cannot reclaim."""


def available_host_memory() -> int:
    available = int(psutil.virtual_memory().available)
    for file, counters in _limits():
        if (limit := _read(file)) is not None:
            stats = dict(line.split() for line in file.with_name("memory.stat").read_text().splitlines())
            available = min(available, limit - sum(int(stats.get(name, 0)) for name in counters))
    return max(available, 0)


@cache
def _limits() -> list[_Limit]:
    """The limits on this process's cgroup and on those above it, in either version of cgroups."""
    found = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for folder in own, *own.parents:
            if not controllers:
                found.append(_Limit(_CGROUPS / folder / "memory.max", ("anon", "shmem")))
            elif "memory" in controllers.split(","):
                found.append(
                    _Limit(_CGROUPS / "memory" / folder / "memory.limit_in_bytes", ("total_rss", "total_shmem"))
                )
    return [limit for limit in found if _read(limit.file) is not None]


def _read(file: Path) -> int | None:
    try:
        limit = int(file.read_text())
    except (OSError, ValueError) as error:  # no such group in this container, or "max"
        blame_descriptors(error)
        return None
    return limit if limit < 1 << 62 else None
