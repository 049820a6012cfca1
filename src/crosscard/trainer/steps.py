"""A commit in several requests, for a server that cannot pause, write and resume in one."""

import threading
import time
from collections.abc import Sequence
from typing import Protocol

from crosscard.protocol import Cue, PauseMode, WorkerStatus, fallback_of
from crosscard.sync.messages import Resumed
from crosscard.trainer.calls import GRACE_SECONDS


class Steps(Protocol):
    """The requests."""

    def is_paused(self) -> bool:
        """Whether anyone has paused the server."""

    def is_fit_to_run(self) -> bool:
        """Whether the weights are whole, and all memory is awake."""

    def pause(self, mode: PauseMode) -> None:
        """Return once nothing generates."""

    def clear_caches(self) -> None:
        """Forget what the old weights computed."""

    def update(self, timeout: float) -> Sequence[WorkerStatus]:
        """Have every worker write the version that it has staged, and the rest as the trainer sends it."""

    def is_resumable(self) -> bool:
        """Whether the last `update` left the server for the trainer to resume, and not for whoever wakes it."""

    def resume(self, timeout: float | None = None) -> None:
        """Generate again. A server whose weights are incomplete must stay paused."""


class CommitInSteps:
    """`ServerControl.commit` and `restore`, made of `steps`."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._stopped_it = False
        self._pausing = threading.Lock()
        """Held by the last commit while its request to pause may be on its way."""

    def commit(self, pause: PauseMode | None, cue: Cue, timeout: float) -> Resumed | None:
        steps, self._stopped_it = self._steps, False
        self._pausing = pausing = threading.Lock()  # an earlier one may be stuck on a server that was frozen
        if not cue.wait():
            return None
        if pause is None:
            return Resumed(fallback=fallback_of(steps.update(timeout)))
        running = not steps.is_paused()
        started = time.perf_counter()
        with pausing:
            # A paused server may still be draining. But `wait` would also run the requests that it has kept.
            if (running or steps.is_fit_to_run()) and cue.wait():
                self._stopped_it = running
                steps.pause(pause)
        draining = time.perf_counter() - started
        # The trainer may give up at any step, and must not find a later one in the middle of its next sync.
        if not cue.wait():
            return None
        steps.clear_caches()
        if not cue.wait():
            return None
        statuses = steps.update(timeout)
        if steps.is_resumable() and cue.wait():
            steps.resume()
        self._stopped_it = False
        return Resumed(time.perf_counter() - started, draining, fallback_of(statuses))

    def restore(self, timeout: float) -> None:
        # A resume that overtook the pause would undo nothing. A pause that takes longer has arrived, and is draining.
        if (pausing := self._pausing).acquire(timeout=min(GRACE_SECONDS, timeout / 2)):
            pausing.release()
        if self._stopped_it:
            self._stopped_it = False
            self._steps.resume(timeout)
