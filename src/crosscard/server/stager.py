"""The thread on which a worker stages versions while its server generates."""

import contextlib
import select
import socket
import threading
from collections.abc import Callable, Iterator

from crosscard.errors import UsageError
from crosscard.link.waiting import GRACE, start_daemon
from crosscard.sync.receiver import Receiver

_LOOK_SECONDS = 0.5


class Stager:
    """Takes turns at `receiver` with the server's own thread, which alone may touch the model.

    `attempt` runs a call and reports its error.
    """

    def __init__(self, receiver: Receiver, attempt: Callable[[Callable[[], None]], object]) -> None:
        self._receiver, self._attempt = receiver, attempt
        self._turn = threading.Lock()
        self._handed_back = threading.Event()
        self._next: socket.socket | None = None
        self._closed = False
        start_daemon(self._run, "crosscard-stage", stop=self.close)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Within this, the caller has the receiver to itself."""
        if not self._turn.acquire(timeout=GRACE):
            raise UsageError("The server is still staging a version from another sync. Sync again.")
        try:
            yield
        finally:
            self._turn.release()
            self._handed_back.set()

    def close(self) -> None:
        self._closed = True
        self._handed_back.set()

    def _run(self) -> None:
        while not self._closed:
            with self._turn:
                self._handed_back.clear()
                self._next = None
                if not self._closed:
                    self._attempt(self._stage)
            if self._next is None:
                self._handed_back.wait(_LOOK_SECONDS)
                continue
            with contextlib.suppress(ValueError):  # closed meanwhile
                poller = select.poll()
                poller.register(self._next, select.POLLIN)
                poller.poll(1000 * _LOOK_SECONDS)

    def _stage(self) -> None:
        self._next = self._receiver.stage()
