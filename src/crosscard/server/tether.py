"""An agent's connection to its trainer, and the thread that makes it and answers on it."""

import logging
import math
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from msgspec.structs import replace

from crosscard.errors import CrosscardError, DeadlineError, PeerLostError
from crosscard.link.address import Address, default_address
from crosscard.link.channel import Channel
from crosscard.link.dialer import authenticate, knock
from crosscard.link.waiting import Waiter, start_daemon
from crosscard.protocol import Answer, Ask, Call, Commit, Expect, Join, Reply, Soon, Status, Version
from crosscard.server.engine import Engine
from crosscard.text import printable

_RETRY_SECONDS = 1.0
_GREETING_SECONDS = 30.0
_CONNECT_SECONDS = 3.0


class Owner(Protocol):
    id: str
    engine: Engine
    version: Version | None
    logger: logging.Logger

    def answer(self, call: Call, given_up: Callable[[], bool], early: Callable[[Answer], None]) -> Answer: ...


class Tether:
    """Calls at `address` until a trainer is there, and again whenever the connection ends.

    An `address` that `is_default` is only a name, for a socket in a private folder.
    """

    def __init__(self, agent: Owner, address: str, is_default: bool, token: str | None) -> None:
        self._agent, self.address, self._is_default, self.token = agent, address, is_default, token
        self._channel: Channel | None = None
        self._expected: Expect | None = None
        """What the trainer has asked for, or nothing where there is none. None while that is not known."""
        self._told: Version | None = None
        """The version that the trainer takes the agent to hold."""
        self._answering = False
        self._due = math.inf
        """If the next call has not begun by then, the process was frozen, and a trainer may have come meanwhile."""
        self._failure: tuple[float, CrosscardError | None] = (0.0, None)
        """When the last call to end began, and why it found no trainer."""
        self._wake, self._closed = threading.Event(), False
        start_daemon(self._run, "crosscard-agent", stop=self.close)

    def place(self) -> str:
        return default_address(self.address) if self._is_default else self.address

    def describe(self, status: Status) -> Status:
        """`status`, with how the server stands to its trainer. A trainer that has just hung up may have moved on."""
        channel, expected = self._channel, None if time.monotonic() > self._due else self._expected
        lost = channel is not None and channel.hung_up()
        lacks = expected is not None and expected.version and not expected.version.is_reached_by(status.version)
        return replace(
            status,
            address=self.address,
            address_is_default=self._is_default,
            trainer=channel is not None and not lost,
            behind=lost or expected is None or bool(lacks),
            stranded=bool(lacks and expected and not expected.coming and not lost),
        )

    def dial_now(self) -> None:
        """Return once a trainer has been reached, or raise why not."""
        asked = time.monotonic()

        def reached() -> bool:
            if (channel := self._channel) is not None and not channel.hung_up():
                return True
            began, failure = self._failure
            if failure and began >= asked:
                raise failure
            self._wake.set()
            return False

        Waiter(_GREETING_SECONDS).until(reached, f"a trainer at {self.address}")

    def refresh(self) -> None:
        """If the version is no longer the one that the trainer knows of, hang up, and so introduce the agent anew."""
        if not self._answering and self._told != self._agent.version:
            self._hang_up()

    def close(self) -> None:
        self._closed = True
        self._hang_up()
        self._wake.set()

    def _hang_up(self) -> None:
        if (channel := self._channel) is not None:
            with suppress(OSError):
                channel.socket.shutdown(socket.SHUT_RDWR)

    def _goes_on(self) -> bool:
        """A trainer would go on syncing to an orphan, and take the server that replaces it for another's."""
        return not (self._closed or self._agent.engine.is_orphaned())

    def _run(self) -> None:
        while self._goes_on():
            self._wake.clear()
            began = time.monotonic()
            try:
                channel = self._dial()
            except DeadlineError:  # a trainer is there, and frozen
                continue
            except CrosscardError as error:
                if not isinstance(error, PeerLostError) and str(error) != str(self._failure[1]):
                    self._agent.logger.warning("crosscard cannot reach a trainer. %s", printable(str(error)))
                self._expected, self._failure = Expect(None), (began, error)
                self._due = time.monotonic() + 1.5 * _RETRY_SECONDS
                self._wake.wait(_RETRY_SECONDS)
                if time.monotonic() > self._due:
                    self._expected = None
                self._due = math.inf
                continue
            with suppress(CrosscardError):
                self._serve(channel)
            self._expected = None
            self._channel = None
            channel.close()

    def _dial(self) -> Channel:
        address = Address.parse(self.place(), self.token)
        try:
            sock = knock(address, _CONNECT_SECONDS)
        except OSError as error:
            raise PeerLostError(
                f"The server finds no trainer at {address.text} ({error}). Set CROSSCARD_ADDRESS to the same place "
                "for both, and for a socket, run both as one user with its folder shared."
            ) from None
        channel = authenticate(address, sock, Waiter(_GREETING_SECONDS))
        try:
            self._told = self._agent.version
            channel.send(Join(self._agent.id, self._told))
            self._expected = channel.expect(Expect, "say which version it has")
        except BaseException:
            channel.close()
            raise
        self._channel = channel
        return channel

    def _serve(self, channel: Channel) -> None:
        channel.peer, poller = "the trainer", select.poll()
        poller.register(channel.socket, select.POLLIN)
        while self._goes_on():
            self.refresh()
            if (message := channel.poll()) is None:
                poller.poll(1000 * _RETRY_SECONDS)
                continue
            if isinstance(message, Expect):
                self._expected = message
            elif isinstance(message, Soon):
                self._agent.engine.look_ahead()
            else:
                self._answer(channel, channel.narrow(message, Ask).call)

    def _answer(self, channel: Channel, call: Call) -> None:
        def reply(answer: Answer) -> None:
            if not once.acquire(blocking=False):
                return
            self._told, self._answering = answer.status.version, False
            if isinstance(call, Commit) and answer.error is None:
                self._expected = Expect(call.version, coming=True)
            with suppress(CrosscardError):  # which the next read raises again
                channel.send(Reply(answer))

        once, self._answering = threading.Lock(), True
        reply(self._agent.answer(call, channel.hung_up, reply))
