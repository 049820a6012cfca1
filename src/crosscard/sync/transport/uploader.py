"""Uploads that torch can only make by blocking, moved to where they block nobody.

torch.xpu counts only its own allocations as pinned. It would stage a non-blocking upload from the imported ring with
an extra copy on the host. A blocking one goes straight to the card, but then waits with no deadline.
"""

from concurrent.futures import Future, wait

import torch

from crosscard.link.waiting import start_daemon
from crosscard.sync.device import Device, Event


class Uploader:
    """Makes blocking uploads one after another, in threads that can be abandoned. The caller polls each future."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._last: Future[None] | None = None

    @property
    def idle(self) -> bool:
        return self._last is None or self._last.done()

    def start(self, destination: torch.Tensor, source: torch.Tensor, after: Event) -> Future[None]:
        previous, future = self._last, Future[None]()

        def run() -> None:
            if previous is not None:
                wait([previous])
            try:
                # A stream that no other thread uses: the runtime may hold a queue's lock while it waits.
                with self._device.side_stream(after, "uploads"):
                    destination.copy_(source)
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(None)

        start_daemon(run, "crosscard-upload")
        self._last = future
        return future
