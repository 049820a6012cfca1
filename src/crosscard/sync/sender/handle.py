"""A version that has been captured, and is finished on a thread of its own."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from crosscard.errors import DeadlineError
from crosscard.sync.report import Report
from crosscard.sync.sender.source import Source, on_every_rank

Finish = Callable[[], Report]
"""The rest of a sync, once its weights have been read."""
Capture = Callable[[], Finish | None]
"""The start of one. It gives None on a rank that only gathers."""

log = logging.getLogger("crosscard")


class Handle:
    """What `send_async` returns. An error that `result` has not raised comes from the next send, or from `close`."""

    def __init__(self, finish: Finish | Report) -> None:
        self._future: Future[Report] = Future()
        self._raised = False
        if isinstance(finish, Report):
            self._future.set_result(finish)
        else:  # no daemon: a script that ends here still commits its last version, or reaches a deadline
            threading.Thread(target=self._run, args=(finish,), name="crosscard-send", daemon=False).start()

    def done(self) -> bool:
        """Whether `result` would return, or raise, at once."""
        return self._future.done()

    def result(self, timeout: float | None = None) -> Report:
        """The report, or the sync's error. With no `timeout`, the sync's own deadlines bound the wait."""
        if wait([self._future], timeout).not_done:
            raise DeadlineError(f"The sync did not end within {timeout:g} s. It goes on: ask for its result again.")
        self._raised = True
        return self._future.result()

    def settle(self) -> None:
        """Wait for the end, and raise an error that nobody has seen."""
        if not self._raised:
            self.result()

    def _run(self, finish: Finish) -> None:
        try:
            self._future.set_result(finish())
        except BaseException as error:
            log.error("A sync begun by send_async failed: %s", error)  # the program may never ask
            self._future.set_exception(error)


def send_now(source: Source, capture: Capture) -> Report:
    return on_every_rank(source, lambda: finish() if (finish := capture()) else None)


def send_in_background(source: Source, capture: Capture) -> Handle:
    """A sharded send ends here and now, as its ranks learn the outcome by a collective."""

    def start() -> Finish | Report | None:
        finish = capture()
        source.released = not source.sharded
        return finish() if finish and source.sharded else finish

    return Handle(on_every_rank(source, start))
