"""What a sender and a receiver share: one call at a time, and a clean slate after any failure."""

import contextlib
import os
import re
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator
from types import TracebackType
from typing import TypeVar

import torch

from crosscard.errors import ResourceError, UsageError
from crosscard.sync.control.address import Address
from crosscard.sync.control.waiting import Waiter
from crosscard.sync.device import Device

E = TypeVar("E", bound="Side")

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

    def __init__(self, address: str | os.PathLike[str], timeout: float, token: str | None) -> None:
        if torch.__version__ < "2.9":
            raise UsageError(f"torch is {torch.__version__}, and crosscard needs 2.9 or later. Upgrade it.")
        self._address = Address.parse(address, token)
        self._waiter = Waiter(timeout)
        self._lock = threading.Lock()
        self._closed = False
        self._pid = os.getpid()
        self._caller: int | None = None

    def interrupt(self, error: BaseException) -> None:
        """From another thread, make the call in progress, or else the next one, raise `error`."""
        self._waiter.interruption = error

    def close(self) -> None:
        """End any sync in progress, and let go of the peers, the address and the memory."""
        self._closed = True
        self.interrupt(UsageError(f"The {type(self).__name__} was closed during a sync."))
        # A signal handler cannot wait for the call that it has interrupted, and a forked child owns nothing.
        if self._caller == threading.get_ident() or self._pid != os.getpid():
            return
        if self._lock.acquire(timeout=self._waiter.timeout):
            try:
                self._release()
            finally:
                self._lock.release()

    def __enter__(self: E) -> E:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        name = type(self).__name__
        if self._closed:
            raise UsageError(f"This {name} is closed. Make a new one.")
        if self._pid != os.getpid():
            raise UsageError(f"This {name} belongs to process {self._pid}. Make a new one after a fork.")
        if not self._lock.acquire(blocking=False):
            raise UsageError(f"This {name} is already in a sync. Call it from one thread at a time.")
        try:
            self._caller = threading.get_ident()
            yield
        except BaseException as cause:
            if not _is_out_of_memory(cause):
                self._fail(cause)
                raise
            error = ResourceError(f"The {name.lower()} ran out of memory. Free some, and sync again: {cause}")
            self._fail(error)
            _forget_locals(cause)
            raise error from cause
        finally:
            self._waiter.interruption = self._caller = None
            self._lock.release()
            if self._closed:
                self.close()

    def _fail(self, error: BaseException) -> None:
        if self._abandon(error):
            # A stream's own exception carries it too, so that one handler serves every failure.
            vars(error)["weights_touched"] = True
        _forget_locals(error)

    def _use(self, device: Device) -> contextlib.AbstractContextManager[object]:
        self._waiter.spin = _CARD_SPIN if device.is_card else 0.0
        return device.current()

    @abstractmethod
    def _abandon(self, error: BaseException) -> bool:
        """Tell the peers and drop them. Returns whether weights may have been written."""

    @abstractmethod
    def _release(self) -> None: ...
