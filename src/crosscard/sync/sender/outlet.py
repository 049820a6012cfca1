"""The sender's data path: hands out slots, downloads each frame once, and passes it to every receiver."""

import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

import torch

from crosscard.sync.control.channel import Channel
from crosscard.sync.control.messages import (
    Frame,
    Hello,
    Linked,
    Sums,
    TransportName,
)
from crosscard.sync.control.waiting import Waiter
from crosscard.sync.device import Device, Event, reached
from crosscard.sync.format.frames import SLOTS
from crosscard.sync.format.packing import pack
from crosscard.sync.sender.peer import Peer
from crosscard.sync.transport.bridge import PATTERN_BYTES, Bridge
from crosscard.sync.transport.choice import make_transport
from crosscard.sync.transport.ring import create_ring, map_ring


class _Shipment(NamedTuple):
    frame: Frame
    encoded: Event


class Outlet:
    """The sender's ring, and the sink that its encoder writes to."""

    def __init__(self, device: Device, waiter: Waiter) -> None:
        self.device, self._waiter = device, waiter
        self._ring = os.fdopen(create_ring(), "rb", buffering=0)
        self._bridge = Bridge(map_ring(self._ring.fileno()), device, waiter)
        self._peers: Sequence[Peer] = ()
        self._free: list[int] = []
        self._shipments: deque[_Shipment] = deque()
        self._busy_since = 0.0
        self.touched = False
        self.seconds: dict[str, float] = {}

    @property
    def buffers(self) -> Sequence[torch.Tensor]:
        return self._bridge.buffers

    def link(self, channel: Channel, hello: Hello, transport: TransportName, host: str) -> Peer:
        """Set up the path to a new receiver, and try it on a known pattern."""
        speed = self._bridge.try_download()
        carrier = make_transport(transport, channel, self.device)
        try:
            carrier.invite(self._bridge, self._ring.fileno(), host)
            carrier.send(0, PATTERN_BYTES, self.device.record_event())
            linked = channel.expect(Linked, "try the link")
        except BaseException:
            carrier.close()
            raise
        path = transport if carrier.on_card else f"{transport} ({self._bridge.path} to {linked.path})"
        return Peer(channel, hello, carrier, path, min(speed, linked.bytes_per_second))

    def begin(self, peers: Sequence[Peer], checksum: bool) -> None:
        """Announce a version. Frames are held back until every receiver says that it can take one."""
        self._peers, self._free = peers, list(range(SLOTS))
        self._shipments.clear()
        self.seconds = {"download": 0.0, "wait": 0.0}
        for peer in peers:
            peer.begin(checksum)

    def acquire(self) -> int:
        """A slot that no receiver is reading."""
        started = time.perf_counter()
        self._until(lambda: bool(self._free), lambda peer: bool(peer.slots) or not peer.ready)
        self.seconds["wait"] += time.perf_counter() - started
        return self._free.pop()

    def give_back(self, slot: int) -> None:
        self._free.append(slot)

    def ship(self, frame: Frame, encoded: Event) -> None:
        """Send the frame in a slot, once the device reaches `encoded`."""
        if not self._shipments:
            self._busy_since = time.perf_counter()
        if self._through_host():
            self._bridge.download(frame.slot, frame.size, encoded)
        self._shipments.append(_Shipment(frame, encoded))
        self._pump()

    def wait(self, event: Event) -> None:
        """Keep frames moving until the device reaches `event`."""
        self._until(lambda: reached(event), lambda peer: False)

    def end(self) -> None:
        self._until(lambda: not self._shipments and all(peer.ready for peer in self._peers), lambda p: not p.ready)
        self.touched = True
        for peer in self._peers:
            peer.end()

    def sums(self) -> list[Sums]:
        self._until(lambda: all(peer.sums for peer in self._peers), lambda peer: not peer.sums)
        return [peer.sums for peer in self._peers if peer.sums]

    def close(self) -> None:
        self._bridge.close()
        self._ring.close()

    def _until(self, done: Callable[[], bool], late: Callable[[Peer], bool]) -> None:
        def step() -> bool:
            self._pump()
            return done()

        def what() -> str:
            names = [peer.channel.peer for peer in self._peers if late(peer)]
            return " and ".join(names) + " to take the sync" if names else f"the work queued on {self.device.where}"

        self._waiter.until(step, what, [peer.channel.socket for peer in self._peers])

    def _pump(self) -> None:
        for peer in self._peers:
            peer.poll(self._released)
        # Every download is moved along, but frames leave in order.
        downloaded = [self._bridge.downloaded(shipment.frame.slot) for shipment in self._shipments]
        for _ in takewhile(bool, downloaded if all(peer.ready for peer in self._peers) else ()):
            frame, encoded = self._shipments.popleft()
            now = time.perf_counter()
            self.seconds["download"] += now - self._busy_since
            self._busy_since = now
            self._publish(frame, encoded)

    def _released(self, slot: int) -> None:
        if not any(slot in peer.slots for peer in self._peers):
            self._free.append(slot)

    def _publish(self, frame: Frame, encoded: Event) -> None:
        self.touched = True
        packed = b""
        if frame.kind != "dense" and frame.size and any(peer.slow for peer in self._peers):
            packed = pack(self._bridge.host[frame.slot][: frame.size].numpy(), frame.blocks)
        for peer in self._peers:
            peer.send_frame(frame, encoded, packed)

    def _through_host(self) -> bool:
        return any(peer.slow or not peer.transport.on_card for peer in self._peers)
