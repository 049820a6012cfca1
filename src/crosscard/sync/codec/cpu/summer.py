"""Sums blocks on the CPU, beside the copying where there are cores to spare."""

import os
from concurrent.futures import Future, ThreadPoolExecutor

from crosscard.sync.device import Device
from crosscard.sync.flat import Flat
from crosscard.sync.format.checksum import Totals, block_sums

_THREADS = 2
_WORTH_A_THREAD = 256 << 10
_SECONDS = 60


def _has_spare_cores() -> bool:
    return len(os.sched_getaffinity(0)) >= 2 * (1 + _THREADS)  # the peer wants as many


class Summer:
    """Computes block checksums, in threads if that pays."""

    def __init__(self, device: Device) -> None:
        spare = not device.is_card and _has_spare_cores()
        self._threads = ThreadPoolExecutor(_THREADS, "crosscard-sum") if spare else None
        self._pending: list[Future[None]] = []

    def start(self, sums: Totals, data: Flat) -> None:
        """Fill `sums` from the blocks in `data`, which must stay as they are until `finish`."""
        if self._threads and len(data) >= _WORTH_A_THREAD:
            self._pending.append(self._threads.submit(_fill, sums, data))
        else:
            _fill(sums, data)

    def finish(self) -> None:
        while self._pending:
            self._pending.pop().result(_SECONDS)


def _fill(sums: Totals, data: Flat) -> None:
    sums[:] = block_sums(data)
