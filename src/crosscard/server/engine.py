"""What an `Agent` needs of a kind of server."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from crosscard.protocol import MAX_TIMEOUT, PauseMode

T = TypeVar("T")

NO_VERSION = "default"
"""What vLLM and SGLang call the weights that they started with."""


class Engine(ABC):
    """The part of a server that schedules requests over one copy of the model. Call its methods within `run`."""

    in_lockstep = False
    """Whether it steps together with other engines, and so can pause and resume only as they do."""

    @abstractmethod
    def run(self, work: Callable[[], T]) -> T:
        """From any other thread, do `work` while nothing else has the engine."""

    @abstractmethod
    def is_paused(self) -> bool:
        """Whether anyone has paused it."""

    @abstractmethod
    def pause(self, mode: PauseMode) -> "Future[None] | None":
        """Take no new request. The future ends once nothing generates. There is none if that is so already."""

    @abstractmethod
    def clear_caches(self, mode: PauseMode) -> bool:
        """Forget what the old weights computed, and say whether that worked."""

    @abstractmethod
    def call_workers(self, call: bytes) -> Sequence[bytes]:
        """Each worker's `Worker.answer`."""

    @abstractmethod
    def publish(self, label: str) -> None:
        """Name the weights so, in the server's replies and routes."""

    @abstractmethod
    def resume(self) -> None:
        """Generate again, even if a pause is still draining."""

    def look_ahead(self) -> None:
        """From any thread, with no wait: a sync is about to begin."""
        return

    def is_orphaned(self) -> bool:
        """From any thread: whether it has outlived its front end, so that no request can reach it."""
        return False

    def agree(self, willing: bool) -> bool:
        """Whether every engine in lockstep is willing. All must ask at once."""
        return willing


class FrontEndEngine(Engine):
    """For a server that pauses in its front end, and so is driven through that event loop. Make it on the loop."""

    def __init__(self) -> None:
        self._loop, self._turn = asyncio.get_running_loop(), threading.RLock()
        self._draining: Future[None] | None = None

    def run(self, work: Callable[[], T]) -> T:
        with self._turn:
            return work()

    def pause(self, mode: PauseMode) -> "Future[None]":
        self._draining = asyncio.run_coroutine_threadsafe(self._pause(mode), self._loop)
        return self._draining

    def resume(self) -> None:
        if self._draining:
            self._draining.cancel()
        self._wait(self._resume())

    def _wait(self, call: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(call, self._loop).result(MAX_TIMEOUT)

    @abstractmethod
    async def _pause(self, mode: PauseMode) -> None: ...

    @abstractmethod
    async def _resume(self) -> None: ...
