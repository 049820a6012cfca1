"""Runs the trainer's half of a step together with the requests that make the workers run theirs."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import TypeVar

from crosscard.errors import CrosscardError, DeadlineError, PeerLostError
from crosscard.sync.sender import Sender

T = TypeVar("T")
R = TypeVar("R")

# A worker's own account, over the sync's socket, says more than its request's failure. Let it arrive first.
GRACE_SECONDS = 0.5


def in_background(call: Callable[[], R]) -> "Future[R]":
    """Run `call` on a daemon thread, so that a frozen server cannot keep this process from exiting."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="crosscard-control", daemon=True).start()
    return future


def run_with_requests(
    sender: Sender, local: Callable[[], T], remotes: Sequence[Callable[[], R]], timeout: float
) -> tuple[T, list[R]]:
    """Run `local` here and each of `remotes` in a thread. A remote's failure ends `local`'s wait for its workers.

    After any failure, close `sender`: a worker that came late would otherwise wait at its address.
    """
    done = threading.Event()

    def run(remote: Callable[[], R]) -> R:
        try:
            return remote()
        except Exception as error:
            cause = error if isinstance(error, CrosscardError) else PeerLostError(f"The server failed: {error}")
            if not done.wait(GRACE_SECONDS):
                sender.interrupt(cause)
            raise

    futures = [in_background(partial(run, remote)) for remote in remotes]
    try:
        result = local()
    finally:
        done.set()
    if wait(futures, timeout).not_done:
        raise DeadlineError(f"The server's workers finished, but it did not answer within {timeout:g} s. See its log.")
    return result, [future.result() for future in futures]
