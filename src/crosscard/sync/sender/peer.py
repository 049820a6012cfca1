"""One receiver, as the sender knows it."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import msgspec
import torch

from crosscard.errors import CrosscardError, DeadlineError, ProtocolError
from crosscard.link.channel import Channel
from crosscard.link.messages import Failure
from crosscard.sync.device import Event
from crosscard.sync.format.coding import Coding
from crosscard.sync.format.manifest import parse_dtype
from crosscard.sync.format.packing import SLOW_LINK
from crosscard.sync.messages import (
    Accept,
    Begin,
    Commit,
    End,
    Entries,
    Frame,
    Hello,
    Holding,
    Offer,
    Prepared,
    Ready,
    Release,
    Room,
    Stage,
    Staged,
    Sums,
    Tabulate,
    Tabulated,
)
from crosscard.sync.report import Report
from crosscard.sync.transport.interface import Transport


@dataclass(eq=False)
class Peer:
    """A connected receiver, and how far it has come in a sync.

    Its methods are the sender's half of the conversation, in order. They alone change its fields, which others read.
    """

    channel: Channel
    hello: Hello
    transport: Transport
    path: str
    speed: float
    """Bytes a second, from the sender's memory to the receiver's."""
    dtypes: dict[str, torch.dtype] | None = None
    """What it accepted of the last offer."""
    coding: Coding | None = None
    has_coding: bool = False
    """It would ask for another, if the manifest were offered again."""
    tabulated: Tabulated | None = None
    holding: Holding | None = None
    current: bool = False
    """It holds the sender's last version."""
    slots: set[int] = field(default_factory=set)
    """Those that it has yet to release."""
    ready: bool = False
    """It takes frames, to stage or to write."""
    room: int = 0
    staged: bool = False
    sums: Sums | None = None

    @property
    def slow(self) -> bool:
        """Its deltas are worth packing."""
        return not self.transport.shares_ring and self.speed < SLOW_LINK

    @property
    def timed_out(self) -> bool:
        reason = self.channel.close_reason
        return isinstance(reason, Failure) and reason.kind == DeadlineError.__name__

    def is_silent(self) -> bool:
        """Still connected, with nothing to say. This takes a message if there is one, so ask only after a failure."""
        try:
            return self.channel.close_reason is None and self.channel.poll() is None
        except CrosscardError:
            return False

    def forget_version(self) -> None:
        self.current = False

    def offer(self, offer: Offer) -> None:
        self.has_coding &= offer.fixed
        self.channel.send(offer)

    def wait_for_accept(self) -> None:
        accept = self.channel.expect(Accept, "check the manifest")
        self.dtypes = {name: parse_dtype(dtype) for name, dtype in accept.dtypes.items()}
        if accept.coding != self.coding:
            self.coding, self.holding, self.current = accept.coding, None, False

    def prepare(self, entries: Entries) -> None:
        self.channel.send(entries)

    def wait_until_prepared(self) -> None:
        self.channel.expect(Prepared, "prepare for the sync")

    def begin(self, checksum: bool, stage: bool = False) -> None:
        self.ready, self.staged, self.channel.traffic = False, False, 0
        self.channel.send(Stage(checksum) if stage else Begin(checksum))

    def ask(self, request: Tabulate) -> None:
        self.tabulated = None
        self.channel.send(request)

    def end_staging(self) -> None:
        self.ready = False
        self.channel.send(End())

    def send_frame(self, frame: Frame, encoded: Event, packed: bytes) -> None:
        """`packed` is the frame's packed payload, if one was made. It goes where it saves time."""
        if not (self.slow and len(packed) < frame.size):
            packed = b""
        self.slots.add(frame.slot)
        self.channel.send(msgspec.structs.replace(frame, packed=len(packed)) if packed else frame)
        self.channel.traffic += len(packed) or frame.size
        self.transport.send(frame.slot, frame.size, encoded, packed)

    def poll(self, released: Callable[[int], None]) -> None:
        """Take in what it has said during a version, and call `released` with each slot that it hands back."""
        while message := self.channel.poll():
            if isinstance(message, Release):
                if message.slot not in self.slots:
                    raise ProtocolError(
                        f"Slot {message.slot} was released by {self.channel.peer}, which did not hold it."
                    )
                self.slots.remove(message.slot)
                released(message.slot)
            elif isinstance(message, Ready):
                self.ready = True
            elif isinstance(message, Room):
                self.ready, self.room = True, message.size
            elif isinstance(message, Staged):
                self.staged = True
            elif isinstance(message, Tabulated):
                self.tabulated = message
            else:
                self.sums = self.channel.narrow(message, Sums)
                self.holding, self.has_coding = self.sums.holding or self.holding, self.sums.has_coding

    def end(self) -> None:
        """Say that the frames are all sent, which asks for its checksums."""
        self.sums = None
        self.channel.send(End())

    def commit(self, report: Report) -> None:
        self.current, self.sums = True, None
        # It has proved that it holds the version, so if it has died since, that is the next sync's news.
        with contextlib.suppress(CrosscardError):
            self.channel.send(Commit(report))

    def close(self, error: BaseException | None = None) -> None:
        self.channel.close(error)
        self.transport.close()


def lacking(peers: Sequence[Peer]) -> list[Peer]:
    """All the receivers of each replica that lacks the last version."""
    replicas = {replica_of(peer) for peer in peers if not peer.current}
    return [peer for peer in peers if replica_of(peer) in replicas]


def replica_of(peer: Peer) -> Hashable:
    return peer if peer.hello.replica is None else peer.hello.replica
