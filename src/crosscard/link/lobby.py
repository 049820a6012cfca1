"""The thread behind a listener: it greets every connection at once, and keeps those admitted until they are taken."""

import contextlib
import logging
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Generator
from typing import NamedTuple

from crosscard.errors import CrosscardError, DeadlineError, PeerLostError, ResourceError
from crosscard.link.channel import Channel, M, VersionError, accept
from crosscard.link.descriptors import descriptor_shortage, lacks_descriptors
from crosscard.link.messages import Goodbye, Message
from crosscard.link.waiting import GRACE, Waiter

log = logging.getLogger("crosscard")

HANDSHAKE_SECONDS = 30.0
MAX_HANDSHAKES = 128
MAX_WAITING = 1024
_MAX_DEPARTED = 64
_SWEEP_SECONDS = 1.0

Greeting = Generator[None, None, Message]
"""Yields whenever it must hear more from the peer, and returns the first message of one that it admits."""


class _Handshake(NamedTuple):
    greeting: Greeting
    deadline: float


class Lobby:
    """Connections between `accept` and their owner.

    It has no lock, as the collector or a signal handler may close it at any point. Whoever pops a channel owns it.
    """

    def __init__(self, name: str, sockets: list[socket.socket], greet: Callable[[Channel], Greeting]) -> None:
        self._name, self._sockets, self._greet = name, sockets, greet
        self._handshakes: dict[Channel, _Handshake] = {}
        self._waiting: dict[Channel, Message] = {}
        self._departed: dict[Channel, Message] = {}
        self.refusal: tuple[str, float] | None = None
        """Why the last connection was refused, and when."""
        self.obstacle: CrosscardError | None = None
        """A refusal that no stranger can cause, so that it is worth ending a wait for."""
        self._closed, self._pid = False, os.getpid()
        self._thread = threading.Thread(target=self._run, name="crosscard-listener", daemon=True)
        self._thread.start()

    def take(self, kind: type[M], wanted: Callable[[M], bool]) -> tuple[Channel, M] | None:
        while (arrival := _pop(self._waiting, kind, wanted)) and arrival[0].hung_up():
            self._see_off(*arrival)
        return arrival

    def take_departed(self, kind: type[M], wanted: Callable[[M], bool]) -> tuple[Channel, M] | None:
        return _pop(self._departed, kind, wanted)

    def replace(self, sock: socket.socket) -> None:
        """Listen on `sock` in place of the first socket."""
        old, self._sockets[0] = self._sockets[0], sock
        _stop_listening(old)

    def close(self) -> None:
        if self._pid != os.getpid():  # the fork closed the child's sockets, and left the thread behind
            return
        self._closed = True
        for sock in self._sockets:
            _stop_listening(sock)
        if self._thread is not threading.current_thread():
            self._thread.join(GRACE)

    def _run(self) -> None:
        swept = time.monotonic()
        while not self._closed:
            sources: list[socket.socket | Channel] = [*self._handshakes, *self._sockets]
            by_descriptor = {(each.socket if isinstance(each, Channel) else each).fileno(): each for each in sources}
            poller = select.poll()
            for descriptor in by_descriptor.keys() - {-1}:
                poller.register(descriptor, select.POLLIN)
            for descriptor, _ in poller.poll(1000 * _SWEEP_SECONDS):
                if not isinstance(source := by_descriptor[descriptor], Channel):
                    self._accept(source)
                elif source in self._handshakes:
                    self._advance(source)
            if time.monotonic() - swept >= _SWEEP_SECONDS:
                swept = time.monotonic()
                self._sweep(swept)
        for channel in [*self._handshakes, *self._waiting.copy()]:
            self._dismiss(channel)

    def _accept(self, listening: socket.socket) -> None:
        try:
            channel = Channel(accept(listening), "a new peer", Waiter(HANDSHAKE_SECONDS))
        except OSError as error:
            if lacks_descriptors(error):
                self.obstacle = descriptor_shortage(error)
                time.sleep(0.05)  # the connection stays in the backlog, and would wake us at once
            return
        if isinstance(self.obstacle, ResourceError):
            self.obstacle = None
        if len(self._handshakes) >= MAX_HANDSHAKES:  # the oldest goes, so that silent ones cannot hold the door
            crowd = ResourceError(f"More than {MAX_HANDSHAKES} connections were in their handshake. Connect again.")
            self._refuse(next(iter(self._handshakes)), crowd)
        self._handshakes[channel] = _Handshake(self._greet(channel), time.monotonic() + HANDSHAKE_SECONDS)
        self._advance(channel)

    def _advance(self, channel: Channel) -> None:
        try:
            next(self._handshakes[channel].greeting)
        except StopIteration as admitted:
            del self._handshakes[channel]
            self._waiting[channel] = admitted.value
            for oldest in list(self._waiting.copy())[:-MAX_WAITING]:
                self._refuse(oldest, ResourceError(f"More than {MAX_WAITING} peers were waiting. Connect again."))
        except Exception as error:  # nothing that a peer does may end the thread
            self._refuse(channel, error)

    def _sweep(self, now: float) -> None:
        for channel, handshake in list(self._handshakes.items()):
            if now > handshake.deadline:
                self._refuse(channel, DeadlineError(f"It had not introduced itself after {HANDSHAKE_SECONDS:g} s."))
        for channel in self._waiting.copy():
            if channel.hung_up() and (message := self._waiting.pop(channel, None)) is not None:
                self._see_off(channel, message)

    def _see_off(self, channel: Channel, message: Message) -> None:
        with contextlib.suppress(CrosscardError):
            channel.check_alive()  # reads its last words
        channel.close()
        if not isinstance(channel.close_reason, Goodbye):
            self._departed[channel] = message
            for oldest in list(self._departed.copy())[:-_MAX_DEPARTED]:
                self._departed.pop(oldest, None)

    def _refuse(self, channel: Channel, error: Exception) -> None:
        if not isinstance(error, PeerLostError):
            log.warning("Refused a connection to %s: %s", self._name, str(error))
            self.refusal = str(error), time.monotonic()
        if isinstance(error, VersionError) and channel.local:
            self.obstacle = VersionError(*error.args)
        self._dismiss(channel, error)

    def _dismiss(self, channel: Channel, error: Exception | None = None) -> None:
        if self._handshakes.pop(channel, None) or self._waiting.pop(channel, None) is not None:
            channel.close(error)


def _pop(queue: dict[Channel, Message], kind: type[M], wanted: Callable[[M], bool]) -> tuple[Channel, M] | None:
    for channel, message in queue.copy().items():
        if isinstance(message, kind) and wanted(message) and queue.pop(channel, None) is not None:
            return channel, message
    return None


def _stop_listening(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)  # wakes the thread, whose poll would keep a closed socket bound
    sock.close()
