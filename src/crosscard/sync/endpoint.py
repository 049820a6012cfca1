"""What a sender and a receiver share: one call at a time, and a clean slate after any failure."""

import contextlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from types import TracebackType
from typing import TypeVar

import torch

from crosscard.errors import ResourceError, UsageError
from crosscard.sync.address import Address
from crosscard.sync.device import Device
from crosscard.sync.waiting import Waiter

E = TypeVar("E", bound="Endpoint")

_CARD_SPIN = 0.02


class Endpoint(ABC):
    def __init__(self, address: str | os.PathLike[str], timeout: float, token: str | None) -> None:
        if torch.__version__ < "2.9":
            raise UsageError(f"torch is {torch.__version__}, and crosscard needs 2.9 or later. Upgrade it.")
        self._address = Address.parse(address, token)
        self._waiter = Waiter(timeout)
        self._lock = threading.Lock()
        self._closed = False

    def interrupt(self, error: BaseException) -> None:
        """From another thread, make the call in progress, or else the next one, raise `error`."""
        self._waiter.interruption = error

    def close(self) -> None:
        self._closed = True
        self.interrupt(UsageError(f"The {type(self).__name__} was closed during a sync."))
        if self._lock.acquire(timeout=self._waiter.timeout):
            try:
                self._release()
            finally:
                self._lock.release()

    def __enter__(self: E) -> E:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        name = type(self).__name__
        if self._closed:
            raise UsageError(f"This {name} is closed. Make a new one.")
        if not self._lock.acquire(blocking=False):
            raise UsageError(f"This {name} is already in a sync. Call it from one thread at a time.")
        try:
            yield
        except (torch.OutOfMemoryError, MemoryError) as cause:
            error = ResourceError(f"The {name.lower()} ran out of memory. Free some, and sync again: {cause}")
            self._fail(error)
            raise error from cause
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            self._waiter.interruption = None
            self._lock.release()

    def _fail(self, error: BaseException) -> None:
        if self._abandon(error):
            # A stream's own exception carries it too, so that one handler serves every failure.
            vars(error)["weights_touched"] = True

    def _use(self, device: Device) -> contextlib.AbstractContextManager[object]:
        self._waiter.spin = _CARD_SPIN if device.is_card else 0.0
        return device.current()

    @abstractmethod
    def _abandon(self, error: BaseException) -> bool:
        """Tell the peers and drop them. Returns whether weights may have been written."""

    @abstractmethod
    def _release(self) -> None: ...
