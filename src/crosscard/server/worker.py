"""One server worker's end of the sync."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

import msgspec
import numpy as np
import torch
from msgspec.structs import replace

from crosscard.errors import CrosscardError, PeerLostError, UsageError
from crosscard.link.address import Address
from crosscard.link.dialer import knock
from crosscard.model.target import ModelTarget
from crosscard.policy.adapter import AdapterTarget
from crosscard.policy.served import ServedModel
from crosscard.protocol import Answer, Commit, Dial, Inspect, LastSync, Status, Watch, WorkerCall
from crosscard.server.stager import Stager
from crosscard.sync.codec.sums import TensorSums
from crosscard.sync.format.checksum import Totals
from crosscard.sync.receiver import Receiver
from crosscard.text import printable

T = TypeVar("T")

_CALL = msgspec.msgpack.Decoder(WorkerCall)
_CONNECT_SECONDS = 3.0
_SUM_SECONDS = 60.0


class Worker:
    """Receives into `target` when its agent says so. A kind of server overrides the hooks at the end."""

    def __init__(self, target: ModelTarget) -> None:
        self.target = target
        self.adapter: AdapterTarget | None = None
        """For a subclass to set, on a server that can take an adapter alone."""
        self.takes_adapters = False
        """Whether the last trainer to connect sends an adapter alone."""
        self._receiver: Receiver | None = None
        self._dialled: Dial | None = None
        self._stager: Stager | None = None
        self._last_sync: LastSync | None = None
        self._changed = False
        self._sums: Totals | None = None
        """Of the weights, from before a call that someone else makes."""

    @property
    def torn(self) -> bool:
        """Whether the weights or the adapter hold part of a version."""
        return self.target.torn or (self.adapter is not None and self.adapter.torn)

    def answer(self, call: bytes) -> bytes:
        """Never raises: after one worker's exception, a server gives the other workers' replies to later calls."""
        answer = self.attempt(lambda: self._answer(_CALL.decode(call)))
        return msgspec.msgpack.encode(replace(answer, status=self._status()))

    def attempt(self, action: Callable[[], object]) -> Answer:
        """Run `action`, and log any error."""
        try:
            # Some servers call with the card as the default device, where the receiver means the host.
            with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
                answer = action()
        except Exception as error:
            outcome = "The weights were not touched."
            if self.torn:
                outcome = "The weights are incomplete, and the server must stay paused until a sync succeeds."
            unexpected = not isinstance(error, CrosscardError)
            self.target.logger.error(
                "crosscard sync failed: %s %s", printable(str(error)), outcome, exc_info=unexpected
            )
            return Answer.failed(error)
        return answer if isinstance(answer, Answer) else Answer(Status())

    def connect(self, dial: Dial, stages: bool = True) -> None:
        """Check the trainer's manifest. Writes nothing."""
        request = dial.prepare
        if (target := self.adapter if request.adapter else self.target) is None:
            raise UsageError("The server takes no adapter. Start it with --enable-lora, or pass lora='merge'.")
        _check_listening(Address.parse(dial.address, dial.token))
        if self._receiver is None or dial != self._dialled:
            self.close()
            target.replica, self.takes_adapters = request.replica, request.adapter
            self._receiver, self._dialled = Receiver(dial.address, target, request.timeout, token=dial.token), dial
            self._stager = Stager(self._receiver, self.attempt) if stages else None
        self._use(self._receiver.prepare)

    def receive(self) -> None:
        if self._receiver is None:
            raise PeerLostError("The server's workers are not connected to a trainer. Sync again.")
        report = self._use(self._receiver.commit if self._stager else self._receiver.receive)
        self._last_sync = LastSync(
            time.time(), report.mode, report.wire_bytes, report.dense_bytes, report.verified, report.seconds
        )
        self._changed, self._sums = self._stager is None, None  # no agent knows of a version that was not staged
        if self.adapter is not None and self.takes_adapters:
            self.adapter.verified()
            return
        self.target.torn = False
        if self.adapter is not None:
            self.adapter.forget()

    def lose_version(self) -> None:
        """Something else writes or discards the weights, so the next version must be whole."""
        self._changed = True
        if self._receiver is not None:  # which may be staging a delta
            self._receiver.interrupt(
                UsageError("Another caller has changed or discarded the server's weights. Sync again.")
            )
        self.close()

    def close(self) -> None:
        if self._stager is not None:
            self._stager.close()
        if self._receiver is not None:
            self._receiver.close()
        self._receiver = self._stager = None

    def _answer(self, call: WorkerCall) -> Answer | None:
        if isinstance(call, Dial):
            self.connect(call)
            return Answer(Status(), model=self._describe())
        if isinstance(call, Commit):
            self._write(call)
        elif isinstance(call, Watch):
            self._watch(call.after)
        elif not isinstance(call, Inspect):
            raise UsageError(f"{self.target.server} does not answer {type(call).__name__}.")
        return None

    def _status(self) -> Status:
        return Status(
            workers=1,
            torn=self.torn,
            changed=self._changed,
            asleep=tuple(sorted(self.target.asleep)),
            fallback=self.target.fallback,
            last_sync=self._last_sync,
        )

    def _watch(self, after: bool) -> None:
        """Weights that fall asleep in between are compared once they wake."""
        if "weights" in self.target.asleep or self._changed or after == (self._sums is None):
            return
        before, self._sums = self._sums, None
        try:
            sums = TensorSums(_SUM_SECONDS).start(self.target.weights())()
        except BaseException:
            self.lose_version()
            raise
        if before is None:
            self._sums = sums
        elif not np.array_equal(before, sums):
            self.target.logger.warning("crosscard finds that something other than a sync has changed the weights")
            self.lose_version()

    def _use(self, call: Callable[[], T]) -> T:
        try:
            with self._stager.turn() if self._stager else nullcontext():
                return call()
        except BaseException:
            self.close()  # so that the engine never waits for a trainer that has not just asked for it
            raise

    def _describe(self) -> ServedModel | None:
        """The model, once it has accepted a manifest."""
        return None

    def _write(self, call: Commit) -> None:
        self.receive()


def _check_listening(address: Address) -> None:
    """The engine stands still while a worker connects, so do not wait for a trainer that should be there already."""
    try:
        knock(address, _CONNECT_SECONDS).close()
    except OSError as error:
        raise PeerLostError(
            f"The server's workers find no trainer at {address.text} ({error}). Set CROSSCARD_ADDRESS to a place that "
            "all of them reach, and for a socket, run both sides as one user with its folder shared."
        ) from None
