"""Moves frames between the ring and a card: directly if the ring can be pinned, else through torch's pinned buffers."""

import contextlib
import logging
import os
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch

from crosscard.errors import ChecksumError, DeadlineError
from crosscard.sync.device import Device, Mark, reached
from crosscard.sync.frames import SLOT_BYTES
from crosscard.sync.transports.pinning import Unpin, pin
from crosscard.sync.waiting import GRACE, Waiter

PATTERN_BYTES = 4 << 20
_COPY_THREADS = min(6, len(os.sched_getaffinity(0)))

log = logging.getLogger("crosscard")


@cache
def pattern() -> torch.Tensor:
    """Known bytes that try a path when connecting."""
    words = np.arange(PATTERN_BYTES // 4, dtype=np.uint32) * np.uint32(2654435761)
    return torch.from_numpy(words.view(np.uint8))


class Bridge:
    def __init__(self, ring: torch.Tensor, device: Device, waiter: Waiter) -> None:
        self._device, self._waiter = device, waiter
        self.host = ring.split(SLOT_BYTES)
        self.buffers = device.empty(len(ring)).split(SLOT_BYTES) if device.is_card else self.host
        """Each slot on the device."""
        self._landing = self.host
        self._threads: ThreadPoolExecutor | None = None
        self._unpin: Callable[[], object] = lambda: None
        self.path = "host"
        if device.is_card:
            unpin = None if os.environ.get("CROSSCARD_PIN") == "0" else pin(ring, device.where)
            if unpin is None:
                self._use_buffers()
            else:
                self.path = "pinned"
                self._unpin = weakref.finalize(self, _unpin_before_unmapping, unpin, ring, os.getpid())

    def download(self, slot: int, size: int, after: Mark) -> Mark:
        """Start copying a slot off the card. Call `land` once the mark is reached."""
        if not (self._device.is_card and size):
            return None
        with self._device.beside(after):
            self._landing[slot][:size].copy_(self.buffers[slot][:size], non_blocking=True)
            return self._device.mark()

    def land(self, slot: int, size: int) -> None:
        self._copy(self.host[slot], self._landing[slot], size)

    def upload(self, slot: int, size: int, after: Mark) -> Mark:
        """Start copying a slot to the card. The slot is free for reuse once the mark is reached."""
        if not (self._device.is_card and size):
            return None
        self._copy(self._landing[slot], self.host[slot], size)
        # torch.xpu does not count imported memory as pinned, and would stage a non-blocking upload on the host.
        blocking = self._device.where.type == "xpu" and self.path == "pinned"
        with self._device.beside(after):
            self.buffers[slot][:size].copy_(self._landing[slot][:size], non_blocking=not blocking)
            return self._device.mark()

    def try_download(self) -> float:
        """Bring the pattern from the device into slot 0, and return the speed in bytes a second."""
        self.host[0][:PATTERN_BYTES].zero_()
        self.buffers[0][:PATTERN_BYTES].copy_(pattern())

        def move() -> None:
            self._wait(self.download(0, PATTERN_BYTES, self._device.mark()))
            self.land(0, PATTERN_BYTES)

        return self._try(move, self.host[0])

    def try_upload(self) -> float:
        """Take the pattern in slot 0 to the device, and return the speed in bytes a second."""
        return self._try(lambda: self._wait(self.upload(0, PATTERN_BYTES, self._device.mark())), self.buffers[0])

    def close(self) -> None:
        with contextlib.suppress(DeadlineError), self._device.beside(None):
            last = self._device.mark()
            Waiter(GRACE).until(lambda: reached(last), "the card's last copy")
            self._unpin()
        if self._threads:
            self._threads.shutdown(wait=False)

    def _try(self, move: Callable[[], None], result: torch.Tensor) -> float:
        seconds = []
        for _ in range(3):
            started = time.perf_counter()
            move()
            seconds.append(time.perf_counter() - started)
        if np.array_equal(result[:PATTERN_BYTES].cpu().numpy(), pattern().numpy()):
            return PATTERN_BYTES / min(seconds)
        if self.path != "pinned":
            raise ChecksumError(
                f"A known pattern arrived wrong between host memory and {self._device.where}. Run `crosscard doctor`."
            )
        log.warning("Copies between %s and the pinned ring gave wrong data; using buffers.", self._device.where)
        self._unpin()
        self._use_buffers()
        return self._try(move, result)

    def _use_buffers(self) -> None:
        self.path = "buffered"
        self._landing = tuple(self._device.host_empty(SLOT_BYTES) for _ in self.host)
        # Threads of our own: launchers often limit torch to one, which copies at a fraction of the link's speed.
        self._threads = ThreadPoolExecutor(_COPY_THREADS, "crosscard-copy")

    def _copy(self, destination: torch.Tensor, source: torch.Tensor, size: int) -> None:
        if self._threads and size:
            into, out_of = destination.numpy()[:size], source.numpy()[:size]
            step = max(1 << 20, -(-size // _COPY_THREADS))
            parts = [slice(start, start + step) for start in range(0, size, step)]
            copies = [self._threads.submit(np.copyto, into[part], out_of[part]) for part in parts[1:]]
            np.copyto(into[parts[0]], out_of[parts[0]])
            for copy in copies:
                copy.result(self._waiter.timeout)

    def _wait(self, mark: Mark) -> None:
        self._waiter.until(lambda: reached(mark), f"a copy on {self._device.where}")


def _unpin_before_unmapping(unpin: Unpin, ring: torch.Tensor, pid: int) -> None:
    """Holding `ring` keeps it mapped until now. A forked child has no driver to ask."""
    if os.getpid() == pid:
        unpin()
