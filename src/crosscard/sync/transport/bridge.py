"""Moves frames between the ring and a card: directly if the ring can be pinned, else through torch's pinned buffers."""

import contextlib
import logging
import os
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import numpy as np
import torch

from crosscard.errors import ChecksumError, DeadlineError
from crosscard.link.waiting import GRACE, Waiter
from crosscard.sync.device import Device, Event, reached
from crosscard.sync.format.frames import SLOT_BYTES
from crosscard.sync.transport.pinning import Unpin, pin
from crosscard.sync.transport.uploader import Uploader

PATTERN_BYTES = 4 << 20
_COPY_THREADS = min(5, max(1, len(os.sched_getaffinity(0)) // 2 - 1))
"""Both sides copy, and each polls on one more core. With more threads than cores, frames stall behind one part.
More than five were slower even with cores to spare."""
_COPY_BYTES = 4 << 20
_YIELD_SECONDS = 20e-6
_NEED_UPLOADER = ("xpu",)

log = logging.getLogger("crosscard")


@cache
def pattern() -> torch.Tensor:
    """Known bytes that try a path when connecting."""
    words = np.arange(PATTERN_BYTES // 4, dtype=np.uint32) * np.uint32(2654435761)
    return torch.from_numpy(words.view(np.uint8))


class Bridge:
    """Each slot twice, in the ring and on the device, and the copies between the two. On the CPU they are one."""

    def __init__(self, ring: torch.Tensor, device: Device, waiter: Waiter) -> None:
        self._device, self._waiter = device, waiter
        self.host: Sequence[torch.Tensor] = ring.split(SLOT_BYTES)
        self.buffers: Sequence[torch.Tensor] = (
            device.empty(len(ring)).split(SLOT_BYTES) if device.is_card else self.host
        )
        """Each slot on the device."""
        self._landing = self.host
        self._threads: ThreadPoolExecutor | None = None
        self._uploader: Uploader | None = None
        self._unpin: Callable[[], object] = lambda: None
        self._downloads: dict[int, tuple[Event, int]] = {}
        self._uploads: dict[int, Event] = {}
        self._copies: dict[int, list[Future[None]]] = {}
        self.path = "host"
        if device.is_card:
            unpin = None if os.environ.get("CROSSCARD_PIN") == "0" else pin(ring, device.where)
            if unpin is None:
                self._use_buffers()
            else:
                self.path = "pinned"
                self._uploader = Uploader(device) if device.where.type in _NEED_UPLOADER else None
                self._unpin = weakref.finalize(self, _unpin_before_unmapping, unpin, ring, os.getpid())

    def download(self, slot: int, size: int, after: Event) -> None:
        """Start bringing a slot off the card, into the ring."""
        if self._device.is_card and size:
            self._wait(lambda: self._copied(slot))  # a failed sync may have left a copy running
            with self._device.side_stream(after):
                self._landing[slot][:size].copy_(self.buffers[slot][:size], non_blocking=True)
                self._downloads[slot] = self._device.record_event(), size

    def downloaded(self, slot: int) -> bool:
        """Move a download along, and say whether the ring has it."""
        if slot in self._downloads:
            event, size = self._downloads[slot]
            if not reached(event):
                return False
            del self._downloads[slot]
            self._start_copy(slot, size, self.host, self._landing)
        return self._copied(slot)

    def fetch(self, slot: int, size: int, after: Event = None) -> None:
        """Start taking a slot from the ring to where the card can read it.

        On XPU that is the card itself, so it waits for `after`, the end of the card's last use of the slot. With none,
        it waits for all the work queued so far.
        """
        if self._uploader and size:
            after = self._device.record_event() if after is None else after
            upload = self._uploader.start(self.buffers[slot][:size], self.host[slot][:size], after)
            upload.add_done_callback(lambda _: self)  # a stuck upload keeps this alive, and so the ring pinned
            self._copies[slot] = [upload]
        if self._threads:  # the slot was handed back before its last upload had left the pinned buffer
            self._wait(lambda: reached(self._uploads.get(slot)))
        self._start_copy(slot, size, self._landing, self.host)

    def fetched(self, slot: int) -> bool:
        return self._copied(slot)

    def upload(self, slot: int, size: int, after: Event, into: torch.Tensor | None = None) -> Event:
        """Start copying a slot to the card, after its `fetch`. The card has it once the event is reached.

        The copy goes to `into`, or else to the slot's buffer. With no event there was no copy, and the buffer has it.
        """
        if not (self._device.is_card and size):
            return None
        self._wait(lambda: self.fetched(slot))
        if self._uploader:
            return None
        with self._device.side_stream(after):
            destination = self.buffers[slot][:size] if into is None else into
            destination.copy_(self._landing[slot][:size], non_blocking=True)
            self._uploads[slot] = self._device.record_event()
        return self._uploads[slot]

    def ring_is_read(self, uploaded: Event) -> Event:
        """When a slot that is being uploaded can be filled again. Through buffers, its `fetch` has emptied it."""
        return None if self._threads else uploaded

    def try_download(self) -> float:
        """Bring the pattern from the device into slot 0, and return the speed in bytes a second."""
        self._wait(lambda: self.downloaded(0))
        self.host[0][:PATTERN_BYTES].zero_()
        self.buffers[0][:PATTERN_BYTES].copy_(pattern())

        def move() -> None:
            self.download(0, PATTERN_BYTES, self._device.record_event())
            self._wait(lambda: self.downloaded(0))

        return self._try(move, self.host[0])

    def try_upload(self) -> float:
        """Take the pattern in slot 0 to the device, and return the speed in bytes a second."""

        def move() -> None:
            after = self._device.record_event()
            self.fetch(0, PATTERN_BYTES, after)
            uploaded = self.upload(0, PATTERN_BYTES, after)
            self._wait(lambda: reached(uploaded))

        return self._try(move, self.buffers[0])

    def close(self) -> None:
        with contextlib.suppress(DeadlineError), self._device.side_stream(None):
            last = self._device.record_event()
            Waiter(GRACE).until(
                lambda: reached(last) and (not self._uploader or self._uploader.idle), "the card's last copy"
            )
            self._unpin()
        if self._threads:
            self._threads.shutdown(wait=False)
        self.host = self.buffers = self._landing = ()  # an error that the caller keeps may keep this object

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
                f"A known pattern arrived wrong between host memory and {self._device.where}. Run `crosscard doctor`.",
                finding="card-copy-wrong",
            )
        log.warning("Copies between %s and the pinned ring gave wrong data; using buffers.", self._device.where)
        self._unpin()
        self._use_buffers()
        return self._try(move, result)

    def _use_buffers(self) -> None:
        self.path, self._uploader = "buffered", None
        self._landing = tuple(self._device.host_empty(SLOT_BYTES) for _ in self.host)
        # Threads of our own: launchers often limit torch to one, which copies at a fraction of the link's speed.
        self._threads = ThreadPoolExecutor(_COPY_THREADS, "crosscard-copy")

    def _start_copy(self, slot: int, size: int, to: Sequence[torch.Tensor], of: Sequence[torch.Tensor]) -> None:
        if self._threads:
            destination, source = to[slot].numpy()[:size], of[slot].numpy()[:size]
            parts = [slice(start, start + _COPY_BYTES) for start in range(0, size, _COPY_BYTES)]
            self._copies[slot] = [self._threads.submit(np.copyto, destination[part], source[part]) for part in parts]

    def _copied(self, slot: int) -> bool:
        if all(copy.done() for copy in self._copies.get(slot, ())):
            for copy in self._copies.pop(slot, ()):
                copy.result()  # raises what the copy raised
            return True
        # The caller polls every slot, and would otherwise keep the GIL from the copying threads.
        if slot == next(iter(self._copies)):
            time.sleep(_YIELD_SECONDS)
        return False

    def _wait(self, done: Callable[[], bool]) -> None:
        self._waiter.until(done, f"a copy between host memory and {self._device.where}")


def _unpin_before_unmapping(unpin: Unpin, ring: torch.Tensor, pid: int) -> None:
    """Holding `ring` keeps it mapped until now. A forked child has no driver to ask."""
    if os.getpid() == pid:
        unpin()
