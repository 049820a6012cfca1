"""The transport within one host."""

from crosscard.link.channel import Channel
from crosscard.link.listener import Listener
from crosscard.sync.device import Event
from crosscard.sync.messages import Welcome
from crosscard.sync.transport.bridge import Bridge
from crosscard.sync.transport.interface import Transport


class ShmTransport(Transport):
    """The receiver maps the sender's own ring, so a frame has arrived as soon as it has been downloaded."""

    shares_ring = True

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def invite(self, bridge: Bridge, ring: int, listener: Listener) -> None:
        self._channel.send(Welcome("shm"), ring)

    def send(self, slot: int, size: int, after: Event, packed: bytes = b"") -> None:
        pass

    def open_ring(self) -> int | None:
        descriptor, self._channel.descriptor = self._channel.descriptor, None
        return descriptor

    def join(self, bridge: Bridge, welcome: Welcome) -> None:
        self._bridge = bridge

    def receive(self, slot: int, size: int, after: Event) -> None:
        self._bridge.fetch(slot, size, after)

    def arrived(self, slot: int) -> bool:
        return self._bridge.fetched(slot)

    def close(self) -> None:
        pass
