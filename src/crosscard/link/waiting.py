"""The one way the sync waits: by polling, up to a deadline."""

import atexit
import math
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Literal, TypeVar

from crosscard.errors import DeadlineError, UsageError

T = TypeVar("T")

GRACE = 3.0
"""Seconds that a call waits for a replacement, when it finds that its peer has died."""

_daemons: weakref.WeakKeyDictionary[threading.Thread, Callable[[], object]] = weakref.WeakKeyDictionary()


def start_daemon(call: Callable[[], object], name: str, stop: Callable[[], object] = lambda: None) -> None:
    """Start a thread that cannot keep the process from exiting. At exit, `stop` asks it to end."""
    thread = threading.Thread(target=call, name=name, daemon=True)
    _daemons[thread] = stop
    thread.start()


def in_background(call: Callable[[], T]) -> "Future[T]":
    """Run `call` on a daemon thread, so that a frozen peer cannot keep this process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="crosscard-call", daemon=True).start()
    return future


@atexit.register
def _let_daemons_finish() -> None:
    """A thread that comes back from torch while the interpreter is shutting down aborts the process."""
    deadline = time.monotonic() + GRACE
    for thread, stop in list(_daemons.items()):
        if thread.is_alive():
            stop()
            thread.join(max(0.0, deadline - time.monotonic()))


class Waiter:
    """Polls until something happens, the timeout passes, or another thread interrupts."""

    def __init__(self, timeout: float) -> None:
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise UsageError(f"timeout is {timeout!r}. Give a finite number of seconds above 0.")
        self.timeout = timeout
        self.spin = 0.0
        """Seconds to poll without sleeping. With a card, a sleep is longer than most of the waits."""
        self.interruption: BaseException | None = None
        self.watch: Callable[[], object] | None = None
        """Called in every wait, which it can end by raising."""

    def until(
        self,
        result: Callable[[], T | Literal[False] | None],
        what: str | Callable[[], str],
        wake: Sequence[socket.socket] = (),
    ) -> T:
        """The first value of `result` that is neither None nor False. Data on a `wake` socket ends a sleep early."""
        started = time.monotonic()
        while (value := result()) is None or value is False:
            if self.interruption is not None:
                raise self.interruption
            if self.watch is not None:
                self.watch()
            waited = time.monotonic() - started
            if waited > self.timeout:
                raise DeadlineError(
                    f"Waited {self.timeout:g} s for {what if isinstance(what, str) else what()}. "
                    "Check that it is running, or raise `timeout`."
                )
            if waited >= self.spin:
                poller = select.poll()
                for sock in wake:
                    poller.register(sock, select.POLLIN)
                poller.poll(min(50, max(1, 50 * waited)))
        return value

    def in_thread(self, call: Callable[[], T], what: str, check: Callable[[], None]) -> T:
        """Run a call that may never return, and abandon it at the deadline or when `check` raises."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

        def finished() -> bool:
            if wait([future], 0.05).not_done:
                check()
            return future.done()

        start_daemon(run, "crosscard-abandonable")
        self.until(finished, what)
        return future.result()
