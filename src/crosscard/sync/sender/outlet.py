"""The sender's data path: hands out slots, downloads each frame once, and passes it to every receiver."""

import os
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple

import torch

from crosscard.errors import DeadlineError
from crosscard.link.channel import Channel
from crosscard.link.listener import Listener
from crosscard.link.waiting import Waiter
from crosscard.sync.device import Device, Event, reached
from crosscard.sync.format.frames import SLOTS
from crosscard.sync.format.packing import pack
from crosscard.sync.format.staging import VARIABLE, stage_limit, staged_size
from crosscard.sync.messages import (
    Frame,
    Hello,
    Linked,
    Sums,
    Tabulate,
    Tabulated,
    TransportName,
)
from crosscard.sync.report import Report
from crosscard.sync.sender.audience import Audience
from crosscard.sync.sender.peer import Peer
from crosscard.sync.sender.rollout import Rollout
from crosscard.sync.transport.bridge import PATTERN_BYTES, Bridge
from crosscard.sync.transport.choice import make_transport
from crosscard.sync.transport.ring import create_ring, map_ring


class _Shipment(NamedTuple):
    frame: Frame
    encoded: Event


class _Phase(Enum):
    STAGING = auto()
    """Frames go to the receivers' staging areas."""
    FLUSHING = auto()
    """The last staged frame is on its way."""
    PAUSING = auto()
    """The receivers' servers have been asked to stand still."""
    WRITING = auto()


class Outlet:
    """The sender's ring, and the sink that its encoder writes to."""

    def __init__(self, device: Device, waiter: Waiter) -> None:
        self.device, self._waiter, self.timeout = device, waiter, waiter.timeout
        self._ring = os.fdopen(create_ring(), "rb", buffering=0)
        self._bridge = Bridge(map_ring(self._ring.fileno()), device, waiter)
        self._audience = Audience((), None, self._lose)
        self._phase = _Phase.WRITING
        self._stage_limit = self._staged_bytes = 0
        self._pausing_since = 0.0
        self._publishing: int | None = None
        self._sockets: list[socket.socket] = []
        self.lost: list[Peer] = []
        """The receivers that were left out and closed, for their owner to forget."""
        self.unstaged_reason: str | None = None
        self._free: list[int] = []
        self._shipments: deque[_Shipment] = deque()
        self._busy_since = 0.0
        self.touched = False
        self.seconds: dict[str, float] = {}

    @property
    def buffers(self) -> Sequence[torch.Tensor]:
        return self._bridge.buffers

    @property
    def peers(self) -> list[Peer]:
        """The receivers of the version in progress."""
        return self._audience.peers

    def link(self, channel: Channel, hello: Hello, transport: TransportName, listener: Listener) -> Peer:
        """Set up the path to a new receiver, and try it on a known pattern."""
        speed = self._bridge.try_download()
        carrier = make_transport(transport, channel, self.device)
        try:
            carrier.invite(self._bridge, self._ring.fileno(), listener)
            carrier.send(0, PATTERN_BYTES, self.device.record_event())
            linked = channel.expect(Linked, "try the link")
        except BaseException:
            carrier.close()
            raise
        path = transport if carrier.on_card else f"{transport} ({self._bridge.path} to {linked.path})"
        return Peer(channel, hello, carrier, path, min(speed, linked.bytes_per_second))

    def begin(self, peers: Sequence[Peer], checksum: bool, rollout: Rollout | None = None) -> None:
        """Announce a version, which a `rollout` has staged. Frames are held back until every receiver takes them."""
        self._audience, self._free = Audience(peers, rollout, self._lose), list(range(SLOTS))
        self._sockets = [peer.channel.socket for peer in peers]
        self._shipments.clear()
        self.seconds, self.unstaged_reason = {"download": 0.0, "wait": 0.0}, None
        self._phase = _Phase.STAGING if rollout else _Phase.WRITING
        self._stage_limit, self._staged_bytes = stage_limit() if rollout else 0, 0
        self._audience.each(lambda peer: peer.begin(checksum, stage=rollout is not None))

    def acquire(self) -> int:
        """A slot that no receiver is reading."""
        if not self._free:
            started = time.perf_counter()
            self._until(lambda: bool(self._free), self._holds_up)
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

    def ask(self, peer: Peer, request: Tabulate) -> Tabulated | None:
        """None if the receiver is left out before it answers."""
        self._until(self._all_ready, self._holds_up)  # or it is not listening
        self._audience.each(lambda each: each.ask(request) if each is peer else None)
        self._until(lambda: peer not in self.peers or peer.tabulated is not None, lambda each: each is peer)
        return peer.tabulated if peer in self.peers else None

    def end(self) -> None:
        self._until(lambda: not self._shipments and self._all_ready(), self._holds_up)
        if self._phase is _Phase.STAGING:
            self._end_staging()
        self._until(lambda: self._phase is _Phase.WRITING, self._holds_up)
        self.touched = True
        self._audience.each(Peer.end)

    def sums(self) -> list[Sums]:
        self._until(lambda: all(peer.sums for peer in self.peers), lambda peer: not peer.sums)
        return [peer.sums for peer in self.peers if peer.sums]

    def commit(self, report: Report) -> None:
        """Confirm the version."""
        for peer in self.peers:
            peer.commit(report)
        self.touched = False

    def close(self) -> None:
        self._bridge.close()
        self._ring.close()

    def _until(self, done: Callable[[], bool], late: Callable[[Peer], bool]) -> None:
        def step() -> bool:
            self._pump()
            return done()

        def what() -> str:
            names = " and ".join(peer.channel.peer for peer in self.peers if late(peer))
            if names and self._phase is _Phase.PAUSING:
                return f"{names}, whose server did not pause (longer requests need pause='abort' or 'keep')"
            return f"{names} to take the sync" if names else f"the work queued on {self.device.where}"

        while True:  # each round leaves out a replica
            try:
                self._waiter.until(step, what, self._sockets)
                return
            except DeadlineError as error:
                if not self._audience.leave_out([peer for peer in self.peers if late(peer)], error):
                    raise

    def _holds_up(self, peer: Peer) -> bool:
        if self._phase is _Phase.FLUSHING:
            return not peer.staged
        return not peer.ready if not self._all_ready() else bool(peer.slots)

    def _all_ready(self) -> bool:
        return all(peer.ready for peer in self.peers)

    def _pump(self) -> None:
        self._audience.each(lambda peer: peer.poll(self._released))
        self._audience.check()
        if self._phase is _Phase.FLUSHING and all(peer.staged for peer in self.peers):
            self._phase, self._pausing_since = _Phase.PAUSING, time.perf_counter()
            self._audience.commit()
        if self._phase is _Phase.PAUSING and self._all_ready():
            self._phase, self.seconds["pause"] = _Phase.WRITING, time.perf_counter() - self._pausing_since
        # Every download is moved along, but frames leave in order.
        downloaded = [self._bridge.downloaded(shipment.frame.slot) for shipment in self._shipments]
        for _ in takewhile(bool, downloaded if self._all_ready() else ()):
            if self._phase is _Phase.STAGING and not self._make_room(self._shipments[0].frame):
                break
            frame, encoded = self._shipments.popleft()
            now = time.perf_counter()
            self.seconds["download"] += now - self._busy_since
            self._busy_since = now
            self._publish(frame, encoded)

    def _make_room(self, frame: Frame) -> bool:
        """Count `frame` among the staged ones, or else end the staging."""
        room = min([self._stage_limit, *(peer.room for peer in self.peers)])
        self._staged_bytes += staged_size(frame)
        if self._staged_bytes > room:
            self.unstaged_reason = (
                f"the version is larger than the {room / 2**20:,.0f} MiB that a server can stage, which is a quarter "
                f"of its free memory and at most {VARIABLE}"
            )
            self._end_staging()
        return self._staged_bytes <= room

    def _end_staging(self) -> None:
        self._phase = _Phase.FLUSHING
        self._audience.each(Peer.end_staging)

    def _released(self, slot: int) -> None:
        if slot not in self._free and not any(slot in peer.slots for peer in self.peers):
            self._free.append(slot)

    def _lose(self, peer: Peer) -> None:
        self.lost.append(peer)
        self._sockets.remove(peer.channel.socket)  # in place, as a wait may be using the list
        for slot in peer.slots - {self._publishing}:
            self._released(slot)

    def _publish(self, frame: Frame, encoded: Event) -> None:
        self.touched |= self._phase is _Phase.WRITING
        packed = b""
        if frame.kind != "dense" and frame.size and any(peer.slow for peer in self.peers):
            packed = pack(self._bridge.host[frame.slot][: frame.size].numpy(), frame.blocks)
        self._publishing = frame.slot
        self._audience.each(lambda peer: peer.send_frame(frame, encoded, packed))
        self._publishing = None
        self._released(frame.slot)  # if every receiver has been left out

    def _through_host(self) -> bool:
        return any(peer.slow or not peer.transport.on_card for peer in self.peers)
