"""The transport between hosts: encrypted, and over the address's one port."""

import contextlib
import os
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeVar

from crosscard.errors import ProtocolError
from crosscard.link.channel import Channel
from crosscard.link.dialer import open_lane
from crosscard.link.identity import random_identity
from crosscard.link.listener import Listener
from crosscard.link.messages import Lane
from crosscard.sync.device import Event
from crosscard.sync.format.frames import SLOT_BYTES
from crosscard.sync.messages import Welcome
from crosscard.sync.transport.bridge import Bridge
from crosscard.sync.transport.interface import Transport
from crosscard.sync.transport.lanes import LaneReader, LaneWriter
from crosscard.sync.transport.ring import create_ring

LANES = min(6, max(1, len(os.sched_getaffinity(0)) // 2))
"""One core encrypts more slowly than a fast network carries. The sender's count is used on both sides."""
_SMALLEST_PART = 256 << 10

End = TypeVar("End", LaneWriter, LaneReader)


class TlsTransport(Transport):
    """Each frame is split among a few lanes, and lands in a ring of the receiver's own.

    A lane has a random identity, which travels in the `Welcome`. So none can stand in for another, or be replayed.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._writers: list[LaneWriter] = []
        self._readers: list[LaneReader] = []
        self._held = contextlib.ExitStack()
        weakref.finalize(self, self._held.close)

    def invite(self, bridge: Bridge, ring: int, listener: Listener) -> None:
        self._bridge = bridge

        def arrival(ticket: bytes) -> tuple[Channel, Lane] | None:
            self._channel.check_alive()
            listener.check(needed=True)
            return listener.take(Lane, lambda lane: lane.ticket == ticket)

        with listener.tickets(LANES) as tickets:
            lanes = tuple((ticket, random_identity()) for ticket in tickets)
            self._channel.send(Welcome("tls", lanes=lanes))
            for ticket, identity in lanes:
                what = f"{self._channel.peer} to open its tls connections to {listener.address.text}"
                with self._channel.waiter.until(partial(arrival, ticket), what)[0].socket as sock:
                    self._writers.append(self._held.enter_context(contextlib.closing(LaneWriter(sock, identity))))

    def send(self, slot: int, size: int, after: Event, packed: bytes = b"") -> None:
        payload = memoryview(packed) if packed else self._bridge.host[slot].numpy().data[:size]
        for writer, start, end in _parts(self._writers, slot, len(payload)):
            writer.write(payload[start:end])

    def open_ring(self) -> int:
        self._ring = create_ring()
        self._held.callback(os.close, self._ring)
        return os.dup(self._ring)

    def join(self, bridge: Bridge, welcome: Welcome) -> None:
        if not welcome.lanes:
            raise ProtocolError("The sender chose tls, and offered no connection. Run the same crosscard on both.")
        for ticket, identity in welcome.lanes:
            with open_lane(self._channel, ticket) as sock:
                reader = LaneReader(sock, identity, self._ring, self._channel)
                self._readers.append(self._held.enter_context(contextlib.closing(reader)))

        def ready() -> bool:
            self._channel.check_alive()
            return self._arrived(None)

        self._channel.waiter.until(ready, f"the tls handshakes with {self._channel.peer}")

    def receive(self, slot: int, size: int, after: Event) -> None:
        for reader, start, end in _parts(self._readers, slot, size):
            reader.read(slot, slot * SLOT_BYTES + start, slot * SLOT_BYTES + end)

    def arrived(self, slot: int) -> bool:
        return self._arrived(slot)

    def close(self) -> None:
        self._held.close()

    def _arrived(self, slot: int | None) -> bool:
        for reader in self._readers:
            reader.poll()
        return not any(slot in reader.due for reader in self._readers)


def _parts(lanes: Sequence[End], slot: int, size: int) -> Iterator[tuple[End, int, int]]:
    """Which lane carries which bytes of a slot. Small frames take turns."""
    step = max(_SMALLEST_PART, -(-size // len(lanes)))
    for number, start in enumerate(range(0, size, step)):
        yield lanes[(slot + number) % len(lanes)], start, min(start + step, size)
