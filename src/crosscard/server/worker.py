"""One server worker's end of the sync."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

import msgspec
import torch

from crosscard.errors import CrosscardError, PeerLostError, UsageError
from crosscard.link.address import Address, default_address
from crosscard.model.target import ModelTarget
from crosscard.policy.adapter import AdapterTarget
from crosscard.protocol import Connect, LastSync
from crosscard.server.stager import Stager
from crosscard.sync.receiver import Receiver
from crosscard.sync.receiver.receiver import PauseRequest
from crosscard.text import printable

T = TypeVar("T")


class WorkerReceiver:
    """Receives into `target` when the trainer asks, from CROSSCARD_ADDRESS or else a private socket of this name."""

    def __init__(self, target: ModelTarget, socket_name: str) -> None:
        self.target = target
        self.adapter: AdapterTarget | None = None
        """For a subclass to set, on a server that can take an adapter alone."""
        self._allowed = os.environ.get("CROSSCARD_ADDRESS")
        self._socket_name = socket_name
        self._receiver: Receiver | None = None
        self._request: Connect | None = None
        self._stager: Stager | None = None
        self.version: int | None = None
        """The last that was verified here."""
        self.last_sync: LastSync | None = None
        self.failed_check: str | None = None
        """What a trainer found wrong with that version."""

    @property
    def address(self) -> str:
        return self._allowed or self._socket_name

    @property
    def address_is_default(self) -> bool:
        return not self._allowed

    @property
    def torn(self) -> bool:
        """Whether the weights or the adapter hold part of a version."""
        return self.target.torn or (self.adapter is not None and self.adapter.torn)

    @property
    def unfit(self) -> bool:
        """Whether nothing may be generated until a sync succeeds."""
        return self.torn or self.failed_check is not None

    @property
    def takes_adapters(self) -> bool:
        """Whether the last trainer to connect sends an adapter alone."""
        return self._request is not None and self._request.adapter

    def attempt(self, action: Callable[[], None]) -> tuple[str, str] | None:
        """Run `action`. Its error is logged and returned, as a class name and a message, and never raised."""
        try:
            # Some servers call with the card as the default device, where the receiver means the host.
            with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
                action()
        except Exception as error:
            outcome = "The weights were not touched."
            if self.torn:
                outcome = "The weights are incomplete, and the server must stay paused until a sync succeeds."
            unexpected = not isinstance(error, CrosscardError)
            self.target.logger.error(
                "crosscard sync failed: %s %s", printable(str(error)), outcome, exc_info=unexpected
            )
            return type(error).__name__, str(error)
        return None

    def prepare(self, fields: object) -> None:
        """Connect, and check the trainer's manifest. Writes nothing."""
        try:
            request = msgspec.convert(fields, Connect)
        except msgspec.ValidationError as error:
            raise UsageError(
                f"Refused a request to connect: {error!s:.200}. Workers connect to their own CROSSCARD_ADDRESS alone."
            ) from None
        if (target := self.adapter if request.adapter else self.target) is None:
            raise UsageError("The server takes no adapter. Start it with --enable-lora, or pass lora='merge'.")
        address = self._allowed or default_address(self._socket_name)
        _check_listening(address)
        self._end_update()
        if self._receiver is None or request != self._request:
            self.close()
            target.replica = request.replica
            self._receiver, self._request = Receiver(address, target, timeout=request.timeout), request
            self._stager = Stager(self._receiver, self.attempt, self._pause, self._staging) if request.stage else None
        self._use(self._receiver.prepare)

    def receive(self) -> None:
        if self._receiver is None:
            raise PeerLostError("The server's workers are not connected to a trainer. Sync again.")
        report = self._use(self._receiver.commit if self._stager else self._receiver.receive)
        self.version, self.failed_check = report.version, None
        self.last_sync = LastSync(time.time(), report.mode, report.wire_bytes, report.dense_bytes, report.verified)
        if self.adapter is not None and self.takes_adapters:
            self.adapter.verified()
            return
        self.target.torn = False
        if self.adapter is not None:
            self.adapter.forget()

    def condemn(self, why: str) -> None:
        """The version failed its trainer's check."""
        self.failed_check = printable(why[:1000])
        self.target.logger.error("crosscard keeps the server paused until a sync succeeds. %s", self.failed_check)

    def close(self) -> None:
        if self._stager is not None:
            self._stager.close()
        if self._receiver is not None:
            self._receiver.close()
        self._receiver = self._stager = None

    def _use(self, call: Callable[[], T]) -> T:
        try:
            with self._stager.turn() if self._stager else nullcontext():
                return call()
        except BaseException:
            self.close()  # so that the engine never waits for a trainer that has not just asked for it
            raise

    def _staging(self) -> None:
        """A version has begun to arrive. This runs on the stager's thread, and must not wait."""

    def _pause(self, request: PauseRequest) -> None:
        """Have the server's engine commit. Only a worker that can reach it from any thread is ever asked."""
        request.answer(UsageError("This worker cannot pause its server."))

    def _end_update(self) -> None:
        """End an update that a lost trainer left open, on a server that keeps track of them."""


def _check_listening(address: str) -> None:
    """The engine stands still while a worker connects, so do not wait for a trainer that should be there already."""
    parsed = Address.parse(address, None)
    with socket.socket(parsed.family) as probe:
        probe.settimeout(3)
        try:
            probe.connect(parsed.target)
        except OSError as error:
            raise PeerLostError(
                f"The server's workers find no trainer at {address} ({error}). Set CROSSCARD_ADDRESS to the same "
                "place for both, and for a socket, run both as one user with its folder shared."
            ) from None
