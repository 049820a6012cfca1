"""A trainer's servers: which take part in a sync, and which are absent or behind."""

import os
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Generic

from crosscard.errors import CrosscardError, DeadlineError, PeerLostError, UsageError
from crosscard.link.address import Address, default_address
from crosscard.link.listener import Listener
from crosscard.link.waiting import Waiter, in_background, start_daemon
from crosscard.protocol import MAX_TIMEOUT, Connect, Expect, Join, Version
from crosscard.sync.messages import Hello
from crosscard.text import printable
from crosscard.trainer.member import Link, Member, S

_PROBE_SECONDS = 2.0
"""What a sync waits to hear from an absent server. One that stays silent is listened to in the background."""
_THAW_SECONDS = 0.01
_GREET_SECONDS = 0.02
_RECALL_SECONDS = 0.5

_holders: dict[str, Callable[[], Callable[[], None] | None]] = {}
"""How to have the client of this process that last listened at an address let go of it."""
os.register_at_fork(after_in_child=_holders.clear)


class Fleet(Generic[S]):
    """A sync needs `minimum` of its members, or else all.

    While it listens, a thread tells each agent that calls which version it must hold. When one lacks that, the thread
    calls `catch_up`. `release` is called when another client of this process needs the address. Both are weak.
    """

    def __init__(
        self,
        address: str | None,
        token: str | None,
        minimum: int | None,
        timeout: float,
        catch_up: Callable[[], Callable[[], None] | None],
        release: Callable[[], Callable[[], None] | None],
    ) -> None:
        if minimum is not None and (isinstance(minimum, bool) or not isinstance(minimum, int) or minimum < 1):
            raise UsageError(f"min_servers is {minimum!r}. Give a whole number from 1 up, or None for all.")
        self._address, self._token, self.minimum, self._timeout = address, token, minimum, timeout
        self._catch_up, self._release = catch_up, release
        self.members: list[Member[S]] = []
        self.listener: Listener | None = None
        self._expected = Expect(None)
        self._callers: dict[str, Link] = {}
        """By their ids, the agents that no member has adopted."""
        self._greeting = threading.RLock()
        self._probes: dict[Member[S], Future[object]] = {}
        self._stopped = threading.Event()
        self._pid = os.getpid()

    @property
    def present(self) -> list[Member[S]]:
        return [member for member in self.members if member.error is None]

    @property
    def spare(self) -> int:
        """How many more may be left out."""
        return len(self.present) - (self.minimum or len(self.members))

    def add(self, server: S) -> None:
        if any(server.url == member.url for member in self.members):
            raise UsageError(f"The server {server.url} is named twice. Name each server once.")
        self.members.append(Member(server, self._timeout))
        self._tell_all()
        if (version := self._expected.version) is None:
            return

        def knows() -> bool:
            status = server.ask(Connect(), _PROBE_SECONDS).status
            return status.behind or version.is_reached_by(status.version)

        # The caller may send it a request next. One that is not up yet asks for itself before it serves.
        with suppress(PeerLostError, DeadlineError):
            Waiter(_PROBE_SECONDS).until(knows, "the server to hear of its trainer")

    def admits(self, hello: Hello) -> bool:
        return any(hello.replica == member.replica for member in self.members)

    def inspect(self, seconds: float) -> list[Member[S]]:
        """Learn about those that are not connected, and return them. Wait up to `seconds` if there would be too few."""
        lacking = asked = [member for member in self.members if member.error or not member.is_linked]
        if self.minimum is not None and lacking:
            if self.minimum > len(self.members):
                raise UsageError(f"min_servers is {self.minimum}, but {len(self.members)} server(s) are named.")
            for member, error in self._probe(lacking).items():
                member.error = error
            asked = [] if self.spare >= 0 else lacking
        self._each(asked, lambda member: member.server.wait_until_up(seconds))
        for member in lacking:
            if member.error is None and (refusal := member.server.status.refusal):
                raise UsageError(printable(f"{member.url}: {refusal}"))
        return lacking

    def muster(self, seconds: float) -> None:
        """`inspect`, and have every server that takes part connected."""
        for member in (lacking := self.inspect(seconds)):
            member.drop()
        if coming := [member for member in lacking if member.error is None]:
            self._listen()
            self._each(coming, self._link)
            self._tell_all()

    def leave_out(self, member: Member[S], error: CrosscardError) -> bool:
        """Whether a sync can go on without `member`, which has failed. If so, it is absent from now on."""
        if member.error is None:
            if self.spare <= 0:
                return False
            member.error = error
        member.drop()
        return True

    def find_lost(self) -> bool:
        """After a failure that named no server: leave out those that do not answer. Returns whether that will do."""
        lost = {member: error for member, error in self._probe(self.present).items() if error}
        return bool(lost) and all(self.leave_out(member, error) for member, error in lost.items())

    def foretell(self, version: Version) -> None:
        """A sync begins. A server that has no part in it, or loses that, is behind from now on."""
        with self._greeting:
            self._expected = Expect(version, coming=True)
            # Hang up rather than tell: one that thaws sees that at once, and could take a request before it reads.
            for agent in [agent for agent in self._callers if self._may_be_ours(agent)]:
                self._callers.pop(agent).channel.close()

    def announce(self, version: Version | None, coming: bool) -> None:
        """A server that lacks `version` must not serve. `coming` says whether it can be sent again."""
        with self._greeting:
            self._expected = Expect(version, coming)
            self._tell_all()

    def recall(self) -> list[Member[S]]:
        """Take back the servers that have called again. Returns those that are behind, and can be sent a version."""
        version = self._expected.version
        if version is None:
            return []
        with self._greeting:
            calling = bool(self._callers)
        asked = [each for each in self.members if (not each.holds(version) if each.is_linked else calling)]
        back = [member for member, error in self._probe(asked).items() if error is None]
        for member in back:
            if member.is_linked or self._adopt(member):
                member.error = None
        self._tell_all()
        return [member for member in back if member.is_linked and not member.holds(version) and _takes_a_sync(member)]

    def hang_up(self) -> None:
        for member in self.members:
            member.drop()

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        self._stopped.set()
        with self._greeting:
            listener, self.listener, self._expected = self.listener, None, Expect(None)
            if listener is not None:
                listener.close()  # first, so that each agent finds no trainer when it calls again
            self.hang_up()
            while self._callers:
                self._callers.popitem()[1].channel.close()

    def _each(self, members: Sequence[Member[S]], call: Callable[[Member[S]], object]) -> None:
        """Make `call` for all at once. Those that fail it are absent, as far as `minimum` allows."""
        lost = None
        for member, done in [(member, in_background(partial(call, member))) for member in members]:
            try:
                done.result(MAX_TIMEOUT)  # each request has a deadline of its own
                member.error = None
            except (PeerLostError, DeadlineError) as error:
                if self.minimum is None:
                    raise
                member.error = lost = error
        if lost and self.spare < 0:
            raise type(lost)(f"Only {len(self.present)} of min_servers={self.minimum} answer. {lost}")

    def _probe(self, members: Collection[Member[S]]) -> dict[Member[S], CrosscardError | None]:
        """Which of `members` answer just now."""
        wait([self._probes[member] for member in members if member in self._probes], _THAW_SECONDS)
        asked: dict[Member[S], Future[object]] = {
            member: in_background(member.server.inspect)
            for member in members
            if member not in self._probes or self._probes[member].done()
        }
        self._probes |= asked
        wait(asked.values(), min(_PROBE_SECONDS, self._timeout))
        found: dict[Member[S], CrosscardError | None] = {}
        for member in members:
            if not self._probes[member].done():
                found[member] = member.error or DeadlineError(
                    f"The server at {member.url} does not answer. See its log."
                )
                continue
            try:
                self._probes.pop(member).result()
                found[member] = None
            except (PeerLostError, DeadlineError) as error:
                found[member] = error
        return found

    def _listen(self) -> None:
        address = Address.parse(self._address or self._default_address(), self._token)
        if self.listener is not None and self.listener.address.text == address.text:
            self.listener.check(needed=True)
            return
        expected = self._expected
        self.close()
        # A client that was dropped may not have been collected yet, and a notebook's may never be.
        if (holder := _holders.get(address.text)) and holder != self._release and (release := holder()):
            release()
        self.listener, self._expected, _holders[address.text] = Listener(address), expected, self._release
        self._stopped = stopped = threading.Event()
        start_daemon(partial(self._keep, stopped), "crosscard-fleet", stop=stopped.set)

    def _default_address(self) -> str:
        member, *others = self.members
        if others:
            raise UsageError("Several servers need one address. Set CROSSCARD_ADDRESS for the trainer and for each.")
        if not member.server.status.address_is_default:
            raise UsageError(
                f"The server at {member.url} connects to {member.server.status.address!r} alone. Set "
                "CROSSCARD_ADDRESS to that for the trainer too."
            )
        return default_address(member.server.status.address)

    def _link(self, member: Member[S]) -> None:
        if not self._adopt(member):
            member.server.ask(Connect())
            what = f"the server at {member.url} to connect. Another trainer may be at its address"
            Waiter(min(_PROBE_SECONDS, self._timeout)).until(partial(self._adopt, member), what)

    def _adopt(self, member: Member[S]) -> bool:
        with self._greeting:
            self._greet()
            agents = member.server.status.agents
            if not agents or not self._callers.keys() >= set(agents):
                return False
            member.adopt([self._callers.pop(agent) for agent in agents])
            self._tell_all()
            return True

    def _keep(self, stopped: threading.Event) -> None:
        recalled_at, catching_up = 0.0, None
        while not stopped.wait(_GREET_SECONDS):
            called = self._greet()
            if catching_up is not None and not catching_up.done():
                continue
            if (called or time.monotonic() > recalled_at + _RECALL_SECONDS) and self._has_one_behind():
                recalled_at, catch_up = time.monotonic(), self._catch_up()
                catching_up = catch_up and in_background(catch_up)
                del catch_up  # which would keep a dropped client alive

    def _greet(self) -> bool:
        """Tell each agent that has called what is expected of it. Returns whether any had."""
        with self._greeting:
            if (listener := self.listener) is None:
                return False
            # A worker that thaws may act on an old call, and its engine stands still while it waits.
            while late := listener.take(Hello, lambda hello: not self.admits(hello)):
                late[0].close()
            for agent in [agent for agent, link in self._callers.items() if link.channel.hung_up()]:
                self._callers.pop(agent).channel.close()
            called = False
            while arrival := listener.take(Join):
                channel, join = arrival
                link, called = Link(channel, join.version, Expect(None, coming=True)), True
                link.tell(self._expected if self._may_be_ours(join.agent) else Expect(None))
                if earlier := self._callers.pop(join.agent, None):
                    earlier.channel.close()
                self._callers[join.agent] = link
            return called

    def _may_be_ours(self, agent: str) -> bool:
        """A member that has restarted has new agents, and a server of another model may share the address."""
        return any(agent in each.server.status.agents or not each.is_linked for each in self.members)

    def _tell_all(self) -> None:
        with self._greeting:
            version = self._expected.version
            for link in [link for member in self.members for link in member.links]:
                if version is None or not version.is_reached_by(link.version):
                    link.tell(self._expected)
            for agent, link in self._callers.items():
                link.tell(self._expected if self._may_be_ours(agent) else Expect(None))

    def _has_one_behind(self) -> bool:
        with self._greeting:
            links = [*self._callers.values(), *(link for member in self.members for link in member.links)]
        return any(
            link.expected.version and link.expected.coming and not link.expected.version.is_reached_by(link.version)
            for link in links
        )


def _takes_a_sync(member: Member[S]) -> bool:
    """Whoever has paused it, or put it to sleep, would not have it resumed."""
    status = member.server.status
    return not (status.refusal or status.asleep or (status.paused and status.is_fit))
