"""What a sender and a receiver share: one call at a time, and a clean slate after any failure."""

import contextlib
import os
import re
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import TracebackType
from typing import TypeVar

import torch

from crosscard.errors import DeadlineError, PeerLostError, ResourceError, UsageError, untagged
from crosscard.link.address import Address
from crosscard.link.descriptors import descriptor_shortage, lacks_descriptors
from crosscard.link.waiting import Waiter
from crosscard.sync.device import Device

E = TypeVar("E", bound="Side")
T = TypeVar("T")

_CARD_SPIN = 0.02
# The CPU's allocator, and an Intel driver outside torch's allocator, raise a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(r"can't allocate memory|UR_RESULT_ERROR_OUT_OF_(DEVICE|HOST)_MEMORY")


def _is_out_of_memory(error: BaseException) -> bool:
    plain = type(error) is RuntimeError and _OUT_OF_MEMORY.search(str(error)) is not None
    return plain or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _forget_locals(error: BaseException | None) -> None:
    """Keep an error from holding a ring or a snapshot through our frames. Its text and the caller's frames stay."""
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__", "").startswith("crosscard.sync."):
                with contextlib.suppress(RuntimeError):  # still running
                    frame.clear()
        error = error.__context__


class Side(ABC):
    """The base of `Sender` and `Receiver`."""

    _name: str
    """In messages, whatever a subclass is called."""

    def __init__(self, address: str | os.PathLike[str], timeout: float, token: str | None) -> None:
        if torch.__version__ < "2.9":
            raise UsageError(f"torch is {torch.__version__}, and crosscard needs 2.9 or later. Upgrade it.")
        self._address = Address.parse(address, token)
        self._waiter = Waiter(timeout)
        self._turn = threading.Lock(), 0
        """The lock of the last call, which is held while that call runs, and its thread."""
        self._claiming = threading.RLock()
        self._unsettled = False
        """A call has begun, and has neither returned nor been cleaned up after."""
        self._closed = False
        self._pid = os.getpid()

    def interrupt(self, error: BaseException) -> None:
        """From another thread, make the call in progress, or else the next one, raise `error`."""
        self._waiter.interruption = error

    def close(self) -> None:
        """End any sync in progress, and let go of the peers, the address and the memory."""
        self._closed = True
        self.interrupt(self._waiter.interruption or UsageError(f"The {self._name} was closed during a sync."))
        # A signal handler cannot wait for the call that it has interrupted, and a forked child owns nothing.
        running, thread = self._turn
        if (running.locked() and thread == threading.get_ident()) or self._pid != os.getpid():
            return
        mine = threading.Lock()
        with mine, contextlib.suppress(DeadlineError):
            Waiter(self._waiter.timeout).until(lambda: self._claim(mine), "the sync to end")
            self._release()

    def __enter__(self: E) -> E:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def _call(self, work: Callable[[], T]) -> T:
        """Run `work` as the one call in progress, on any thread, and clean up if it fails.

        A Ctrl-C can land between any two steps of Python, those of a context manager included. Only a `with` on a
        bare lock is sure to be undone, so each call brings its own, and the side is busy while that one is held.
        """
        name = self._name
        if self._pid != os.getpid():
            raise UsageError(f"This {name} belongs to process {self._pid}. Make a new one after a fork.")
        mine = threading.Lock()
        try:
            with mine:
                claimed = self._claim(mine)
                if self._closed:
                    raise UsageError(f"This {name} is closed. Make a new one.")
                if not claimed:
                    raise UsageError(f"This {name} is already in a sync. Call it from one thread at a time.")
                return self._attempt(work)
        finally:
            if self._closed and self._turn[0] is mine:
                self.close()

    def _claim(self, mine: threading.Lock) -> bool:
        with self._claiming:
            if self._turn[0].locked():
                return False
            self._turn = mine, threading.get_ident()
            return True

    def _attempt(self, work: Callable[[], T]) -> T:
        try:
            if self._unsettled:  # a second Ctrl-C cut the last clean-up short
                self._abandon(KeyboardInterrupt())
            self._unsettled = True
            result = work()
            self._unsettled = False
            return result
        except BaseException as cause:
            if _is_out_of_memory(cause):
                name = self._name.lower()
                error = ResourceError(f"The {name} ran out of memory. Free some, and sync again: {cause}")
            elif lacks_descriptors(cause):
                error = descriptor_shortage(cause)
            else:
                self._fail(cause)
                raise
            self._fail(error)
            _forget_locals(cause)
            raise error from cause
        finally:
            self._waiter.interruption = None

    def _fail(self, error: BaseException) -> None:
        # Only this side's caller can have misused it. To the peer, a side that is closed has left.
        left = self._closed and isinstance(error, UsageError)
        if self._abandon(PeerLostError(untagged(str(error))) if left else error):
            # A stream's own exception carries it too, so that one handler serves every failure.
            vars(error)["weights_touched"] = True
        self._unsettled = False
        _forget_locals(error)

    def _use(self, device: Device) -> contextlib.AbstractContextManager[object]:
        self._waiter.spin = _CARD_SPIN if device.is_card else 0.0
        return device.current()

    @abstractmethod
    def _abandon(self, error: BaseException) -> bool:
        """Tell the peers and drop them. Returns whether weights may have been written."""

    @abstractmethod
    def _release(self) -> None: ...
