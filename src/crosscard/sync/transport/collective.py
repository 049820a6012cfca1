"""The transports of torch.distributed: xccl, nccl and gloo."""

import torch

from crosscard.link.channel import Channel
from crosscard.link.listener import Listener
from crosscard.sync.device import Device, Event
from crosscard.sync.messages import TransportName, Welcome
from crosscard.sync.transport.bridge import Bridge
from crosscard.sync.transport.group import Group
from crosscard.sync.transport.interface import Transport
from crosscard.sync.transport.ring import create_ring


class CollectiveTransport(Transport):
    """Each frame is one broadcast in a two-rank group, and lands in a ring of the receiver's own."""

    def __init__(self, name: TransportName, channel: Channel, device: Device) -> None:
        self._group, self._device = Group(name, channel, device), device
        self.on_card = self._group.on_card

    def invite(self, bridge: Bridge, ring: int, listener: Listener) -> None:
        self._bridge = bridge
        self._group.host(listener.address.host or "127.0.0.1")

    def send(self, slot: int, size: int, after: Event, packed: bytes = b"") -> None:
        if size:
            with self._device.side_stream(after):
                if packed:
                    payload = torch.frombuffer(bytearray(packed), dtype=torch.uint8).to(self._group.where)
                else:
                    payload = self._bytes(slot, size)
                self._group.start(slot, payload)

    def open_ring(self) -> int:
        return create_ring()

    def join(self, bridge: Bridge, welcome: Welcome) -> None:
        self._bridge = bridge
        self._group.join(welcome)

    def receive(self, slot: int, size: int, after: Event) -> None:
        if size:
            with self._device.side_stream(after, "arrivals"):
                self._group.start(slot, self._bytes(slot, size))

    def arrived(self, slot: int) -> bool:
        return self._group.finished(slot)

    def close(self) -> None:
        self._group.close()

    def _bytes(self, slot: int, size: int) -> torch.Tensor:
        return (self._bridge.buffers if self.on_card else self._bridge.host)[slot][:size]
