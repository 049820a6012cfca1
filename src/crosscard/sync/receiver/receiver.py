"""The server's end of a sync."""

import dataclasses
import os
import socket
import time
from collections.abc import Mapping
from itertools import chain

import torch

from crosscard.errors import CrosscardError, DeadlineError, PeerLostError, ProtocolError
from crosscard.link.channel import Channel
from crosscard.link.dialer import authenticate, reach
from crosscard.link.messages import Failure, Message
from crosscard.link.waiting import GRACE, Waiter
from crosscard.sync.device import Device
from crosscard.sync.format.coding import Coding
from crosscard.sync.format.manifest import TensorSpec, parse_manifest
from crosscard.sync.messages import (
    Accept,
    Begin,
    Entries,
    Hello,
    Offer,
    Prepared,
    Stage,
    Welcome,
    rows_of,
)
from crosscard.sync.receiver.held import HeldTarget
from crosscard.sync.receiver.inlet import Inlet
from crosscard.sync.receiver.subscriber import Subscriber
from crosscard.sync.receiver.target import Target
from crosscard.sync.report import Report
from crosscard.sync.side import Side
from crosscard.sync.weights import Held


@dataclasses.dataclass
class _Connection:
    channel: Channel
    device: Device
    inlet: Inlet | None = None
    manifest: list[TensorSpec] | None = None
    dtypes: Mapping[str, torch.dtype] = dataclasses.field(default_factory=dict)
    subscriber: Subscriber | None = None
    early: Message | None = None
    """A message that `prepare` or `stage` has left for another call."""
    staged: bool = False
    idle: bool = True


class Receiver(Side):
    """Updates `weights` in place from the sender at `address`. `timeout` bounds each wait, in seconds.

    After any failure the connection is dropped: the next `receive` makes a new one, and its sync is dense.
    """

    _name = "Receiver"

    def __init__(
        self, address: str | os.PathLike[str], weights: Held | Target, timeout: float = 60, *, token: str | None = None
    ) -> None:
        super().__init__(address, timeout, token)
        self._target = weights if isinstance(weights, Target) else HeldTarget(weights)
        self._connection: _Connection | None = None

    @property
    def takes_codes(self) -> bool:
        """Whether the sender has agreed to the target's coding."""
        subscriber = self._connection.subscriber if self._connection else None
        return subscriber is not None and subscriber.coding is not None

    def receive(self) -> Report:
        """Wait for the next version, and return once the weights hold it. Leave them alone until then."""
        return self._call(lambda: self._receive(*self._connect()))

    def prepare(self) -> None:
        """Connect, and check the sender's manifest, without writing. Pairs with `Sender.prepare`."""

        def prepare() -> None:
            connection = self._connect()[0]
            with self._use(connection.device):
                if isinstance(message := self._next(connection), Begin):
                    connection.early = message
                else:
                    self._answer(connection, message)

        self._call(prepare)

    def stage(self) -> socket.socket | None:
        """If the sender has begun to stage a version, keep its frames for `commit`. The weights may be in use.

        Returns the socket that is readable when this is next worth calling. Otherwise another call is due first.
        """
        return self._call(self._stage)

    def commit(self) -> Report:
        """`receive`, for the version that is staged. With none, it fails at once."""
        connection = self._connection
        if connection is None or (inlet := connection.inlet) is None or not connection.staged:
            raise PeerLostError("No version is staged here: its sender has left. Sync again.")
        connection.staged = False
        return self._call(lambda: self._receive(connection, inlet))

    def _stage(self) -> socket.socket | None:
        connection = self._connection
        if connection is None or connection.inlet is None or (connection.early and not connection.staged):
            return None
        try:
            message = connection.channel.poll()
        except CrosscardError:  # before any write, a sender may leave, and its reasons are its own
            self._disconnect(None)
            return None
        if message is None:
            return connection.channel.socket
        if connection.staged:
            raise ProtocolError(f"The sender sent {type(message).__name__} before the staged version was committed.")
        if not isinstance(message, Stage):
            connection.early = message
            return None
        if connection.subscriber is None:
            raise ProtocolError("The sender began a version before it offered a manifest.")
        connection.idle = False
        with self._use(connection.device):
            connection.subscriber.stage(connection.channel, connection.inlet)
        connection.early, connection.staged = Begin(message.checksum), True
        return connection.channel.socket

    def _receive(self, connection: _Connection, inlet: Inlet) -> Report:
        with self._use(connection.device):
            while not isinstance(message := self._next(connection), Begin):
                self._answer(connection, message)
            if connection.subscriber is None:
                raise ProtocolError("The sender began a version before it offered a manifest.")
            started = time.perf_counter()
            try:
                report = connection.subscriber.receive(connection.channel, inlet, message)
            finally:
                if isinstance(self._target, HeldTarget):
                    self._target.let_go()
        return dataclasses.replace(report, seconds=time.perf_counter() - started)

    def _connect(self) -> tuple[_Connection, Inlet]:
        if self._connection is None or self._connection.inlet is None:
            return self._dial(self._waiter, self._waiter)
        try:
            self._connection.channel.check_alive()
        except CrosscardError as error:
            lost = type(error)(*error.args)  # a copy, as the error and this frame would keep each other alive
            failed = isinstance(self._connection.channel.close_reason, Failure)
        else:
            return self._connection, self._connection.inlet
        # The sender left before this call. Carry on if one is there now; after a failure, only if it is trying again.
        self._disconnect(None)
        brief = Waiter(min(GRACE, self._waiter.timeout))
        try:
            return self._dial(brief, brief if failed else self._waiter)
        except DeadlineError:
            if self._connection is None or (failed and self._connection.idle):
                self._disconnect(None)
                raise lost from None
            raise

    def _dial(self, for_socket: Waiter, for_welcome: Waiter) -> tuple[_Connection, Inlet]:
        manifest = self._target.manifest()
        device = Device(self._target.device)
        hello = Hello(device.location(), self._target.replica, None if manifest is None else rows_of(manifest))
        sock = reach(self._address, for_socket)
        self._connection = connection = _Connection(authenticate(self._address, sock, for_welcome), device)
        connection.channel.send(hello)
        welcome = connection.channel.expect(Welcome, "start a sync")
        connection.idle, connection.channel.waiter = False, self._waiter
        with self._use(device):
            connection.inlet = Inlet(connection.channel, welcome, device)
            connection.inlet.link(welcome)
        return connection, connection.inlet

    def _next(self, connection: _Connection) -> Message:
        connection.idle = True
        message, connection.early = connection.early or connection.channel.next("start a sync"), None
        connection.idle = False
        return message

    def _answer(self, connection: _Connection, message: Message) -> None:
        channel = connection.channel
        offer = channel.narrow(message, Offer)
        manifest = parse_manifest(offer.manifest)
        if manifest != connection.manifest:
            connection.subscriber = None
            connection.manifest, connection.dtypes = manifest, self._target.accept(manifest)
        coding = self._target.coding(offer.codings)
        coding = None if offer.fixed and coding not in offer.codings else coding
        coded = coding.sources() if coding else ()
        dtypes = {name: dtype for name, dtype in connection.dtypes.items() if name not in coded}
        channel.send(Accept({name: str(dtype) for name, dtype in dtypes.items()}, coding))
        laid_out = channel.expect(Entries, "lay out the version")
        # One name can have an entry for each dtype, so the rows are not a manifest together.
        entries = [parse_manifest([row])[0] for row in laid_out.entries]
        shapes = {spec.name: spec.shape for spec in chain(manifest, *map(Coding.entries, laid_out.codings))}
        if len(set(entries)) < len(entries) or any(shapes.get(entry.name) != entry.shape for entry in entries):
            raise ProtocolError("The sender's image does not match the manifest that it offered.")
        last = connection.subscriber
        if last is None or (last.image.entries, last.coding) != (entries, coding):
            connection.subscriber = last = None  # frees its staging area first
            connection.subscriber = Subscriber(self._target, connection.device, manifest, dtypes, entries, coding)
        channel.send(Prepared())

    def _abandon(self, error: BaseException) -> bool:
        connection = self._connection
        if connection is None:
            return False
        touched = connection.subscriber is not None and connection.subscriber.touched
        if not (connection.idle and isinstance(error, DeadlineError)):
            self._disconnect(error)
        elif connection.inlet is None:  # a sender that is merely late keeps its connection, and its deltas
            self._disconnect(None)
        return touched

    def _release(self) -> None:
        self._disconnect(None)
        if self._closed:
            vars(self).pop("_target", None)

    def _disconnect(self, error: BaseException | None) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.channel.close(error)
            inlet, connection.inlet, connection.subscriber = connection.inlet, None, None
            if inlet:
                with connection.device.current():
                    inlet.close()
