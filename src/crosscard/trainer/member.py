"""One server of a fleet, with the connections that its agents have made to the trainer."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from crosscard.errors import CrosscardError
from crosscard.link.channel import Channel
from crosscard.link.waiting import Waiter
from crosscard.protocol import Answer, Ask, Expect, LinkCall, Reply, Soon, Version, joined
from crosscard.trainer.server import Server

S = TypeVar("S", bound=Server)
_SPIN_SECONDS = 0.001
"""An answer follows its workers' last word so closely that waking from a sleep would take longer."""


@dataclass
class Link:
    """The connection from one agent."""

    channel: Channel
    version: Version | None
    """What the agent holds."""
    expected: Expect
    """What it was last told."""

    def tell(self, expected: Expect) -> None:
        if expected != self.expected:
            self.expected = expected
            with suppress(CrosscardError):  # it will be told when it calls again
                self.channel.send(expected)


class Member(Generic[S]):
    """It is absent, with an `error`; or else behind or current, by what its `links` hold."""

    def __init__(self, server: S, timeout: float) -> None:
        self.server, self.url, self._timeout = server, server.url, timeout
        self.error: CrosscardError | None = None
        self.links: Sequence[Link] = ()
        self.replica = ""
        """What its workers call themselves. Each connection has a new name, so that a late worker is not taken in."""
        self.proved: object = None
        """The adapter that it has shown, since it connected, that it computes with."""
        self._answers: dict[int, Answer] = {}

    @property
    def is_linked(self) -> bool:
        return bool(self.links) and not any(link.channel.hung_up() for link in self.links)

    def holds(self, version: Version) -> bool:
        return bool(self.links) and all(version.is_reached_by(link.version) for link in self.links)

    def adopt(self, links: Sequence[Link]) -> None:
        self.drop()
        self.links, self.replica = links, secrets.token_hex(8)
        for link in links:
            link.channel.peer, link.channel.waiter = f"the server at {self.url}", Waiter(self._timeout)

    def drop(self) -> None:
        """Hang up. Its agents undo any pause that they are in, and call again."""
        links, self.links, self.replica, self.proved = self.links, (), "", None
        for link in links:
            link.channel.close()

    def forewarn(self) -> None:
        """An idle server then looks at its model while the trainer looks at its own."""
        for link in self.links:
            with suppress(CrosscardError):  # which the sync will find
                link.channel.send(Soon())

    def begin(self, call: LinkCall) -> None:
        self._answers = {}
        for link in self.links:
            link.channel.send(Ask(call))

    def poll(self) -> Answer | None:
        """The answer to `begin`, once every agent has given its own. Raises the first error that one reports."""
        for number, link in enumerate(self.links):
            if number not in self._answers and (message := link.channel.poll()):
                answer = link.channel.narrow(message, Reply).answer
                link.version = answer.status.version
                self._answers[number] = answer.checked(self.url)
        return joined(list(self._answers.values())) if len(self._answers) == len(self.links) > 0 else None

    def finish(self, what: str) -> Answer:
        sockets = [link.channel.socket for link in self.links]
        waiter = Waiter(self._timeout)
        waiter.spin = _SPIN_SECONDS
        return waiter.until(self.poll, f"the server at {self.url} to {what}", sockets)

    def ask(self, call: LinkCall, what: str) -> Answer:
        try:
            self.begin(call)
            return self.finish(what)
        except BaseException:
            self.drop()  # or a late answer would be taken for the next call's
            raise
