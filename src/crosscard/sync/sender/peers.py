"""The sender's receivers: admits them, agrees on the image with them, and notices when they leave."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from itertools import chain

import torch

from crosscard.errors import CrosscardError, DeadlineError, MismatchError, PeerLostError, UsageError
from crosscard.link.channel import Channel
from crosscard.link.listener import Listener
from crosscard.link.messages import Goodbye
from crosscard.link.waiting import GRACE, Waiter
from crosscard.sync.format.coding import Coding
from crosscard.sync.format.manifest import TensorSpec, check_cast, no_place, parse_manifest
from crosscard.sync.messages import Entries, Hello, Offer, TransportName, rows_of
from crosscard.sync.sender.outlet import Outlet
from crosscard.sync.sender.peer import Peer, replica_of
from crosscard.sync.transport.choice import choose_transport


class Peers:
    """The set of connected receivers: those of `listener` that are `wanted`. It alone adds and removes them."""

    def __init__(
        self,
        listener: Listener,
        transport: TransportName | None,
        waiter: Waiter,
        wanted: Callable[[Hello], bool] = lambda hello: True,
    ) -> None:
        self._listener, self._transport, self._waiter, self._wanted = listener, transport, waiter, wanted
        self.linked: list[Peer] = []
        self._death: tuple[CrosscardError, float] | None = None

    def admit(self, minimum: int, outlet: Outlet) -> None:
        """Take in every waiting receiver, and wait until there are `minimum`."""

        def enough() -> bool:
            self.prune()
            accepting_until = time.monotonic() + self._waiter.timeout
            while time.monotonic() < accepting_until and (arrival := self._listener.take(Hello, self._wanted)):
                self._link(*arrival, outlet)
            while departure := self._listener.take_departed(Hello, self._wanted):
                channel, hello = departure
                channel.peer = _name(hello)
                self._note_death(channel.loss())
            self._listener.check(needed=len(self.linked) < minimum)
            if len(self.linked) >= minimum:
                return True
            if self._death and time.monotonic() > self._death[1]:
                raise self._death[0]
            return False

        def what() -> str:
            came = f"{len(self.linked)} came{self._listener.refusal}"
            return f"{minimum} receiver(s) at {self._listener.address.text}; {came}"

        try:
            self._waiter.until(enough, what)
        finally:
            self._death = None

    def prune(self) -> None:
        """Forget the receivers that have left."""
        for peer in list(self.linked):
            try:
                peer.channel.check_alive()
            except CrosscardError as error:
                self.linked.remove(peer)
                peer.close()
                if peer.channel.close_reason is None:
                    self._note_death(error)

    def forget(self, closed: Collection[Peer]) -> None:
        self.linked = [peer for peer in self.linked if peer not in closed]

    def drop_replica(self, replica: Hashable) -> None:
        members = [peer for peer in self.linked if replica_of(peer) == replica]
        self.forget(members)
        for peer in members:
            peer.close()

    def expected(self) -> tuple[list[TensorSpec], list[tuple[str, str]]]:
        """A manifest for a stream that has none, and the names that the receiver ties together."""
        rows = next((peer.hello.manifest for peer in self.linked if peer.hello.manifest), None)
        if rows is None:
            raise UsageError("These receivers need to know a stream's tensors in advance. Pass `manifest` to `send`.")
        specs = parse_manifest(rows)
        ties = [(spec.name, spec.tied_to) for spec in specs if spec.tied_to is not None]
        return [spec._replace(tied_to=None) for spec in specs], ties

    def negotiate(
        self, manifest: Sequence[TensorSpec], codings: tuple[Coding, ...], fixed: bool
    ) -> tuple[list[TensorSpec], tuple[Coding, ...]]:
        """Offer `manifest` to every receiver, and return the image's entries and codings. See `Offer`."""
        offer = Offer(rows_of(manifest), codings, fixed)
        for peer in self.linked:
            peer.offer(offer)
        for peer in self.linked:
            peer.wait_for_accept()
        # In an order that a receiver's return does not change.
        codings = tuple(sorted({peer.coding for peer in self.linked if peer.coding}, key=repr))
        entries = self._entries(manifest, codings)
        message = Entries(rows_of(entries), codings)
        for peer in self.linked:
            peer.prepare(message)
        for peer in self.linked:
            peer.wait_until_prepared()
        return entries, codings

    @contextlib.contextmanager
    def naming_the_late(self) -> Iterator[None]:
        try:
            yield
        except PeerLostError as error:
            if late := self.late_receiver_error():
                raise late from error
            raise

    def late_receiver_error(self) -> DeadlineError | None:
        """A receiver that times out blames the sender. Name the ones that the sender was waiting for."""
        timed_out = [peer for peer in self.linked if peer.timed_out]
        late = [
            peer
            for peer in self.linked
            if timed_out
            and (not peer.ready or peer.slots or (timed_out[0].sums and not peer.sums))
            and peer.is_silent()
        ]
        if not late:
            return None
        names = " and ".join(peer.channel.peer for peer in late)
        return DeadlineError(
            f"A receiver reached its deadline while {names} held up the sync. "
            "Check that it is running, or raise `timeout`."
        )

    def drop(self, error: BaseException | None = None) -> None:
        while self.linked:
            self.linked.pop().close(error)
        self._death = None

    def _entries(self, manifest: Sequence[TensorSpec], codings: Sequence[Coding]) -> list[TensorSpec]:
        specs = {spec.name: spec for spec in manifest}
        wanted: dict[str, set[torch.dtype]] = {spec.name: set() for spec in manifest if spec.tied_to is None}
        placed: dict[Hashable, set[str]] = defaultdict(set)
        for peer in self.linked:
            roots = placed[replica_of(peer)]
            roots.update(peer.coding.sources() if peer.coding else ())
            for name, dtype in (peer.dtypes or {}).items():
                if name not in specs:
                    raise MismatchError(f"{name!r} was asked for by {peer.channel.peer}, and is not in the manifest.")
                check_cast(name, specs[name].dtype, dtype)
                root = specs[name].tied_to or name
                wanted[root].add(dtype)
                roots.add(root)
        if homeless := [name for name in wanted if not all(name in roots for roots in placed.values())]:
            raise no_place(homeless)
        entries = {
            name: [specs[name]._replace(dtype=each) for each in sorted(wanted[name], key=str)] for name in wanted
        }
        order, scales = {name: number for number, name in enumerate(entries)}, []
        for coding in codings:  # each layer where a `Coder` gives it
            coding.check(specs)
            codes, last = coding.layout()
            scales.append(last)
            for layer, own in zip(coding.layers, codes, strict=True):
                entries[max((piece.name for piece in layer.pieces), key=order.__getitem__)] += own
        return [*chain(*entries.values()), *scales]

    def _link(self, channel: Channel, hello: Hello, outlet: Outlet) -> None:
        channel.peer, channel.waiter = _name(hello), self._waiter
        waiting = False
        try:
            channel.check_alive()
            waiting = True
            transport = choose_transport(self._transport, outlet.device.location(), hello.location, channel.local)
            self.linked.append(outlet.link(channel, hello, transport, self._listener))
        except BaseException as error:
            channel.close(error)
            if isinstance(channel.close_reason, Goodbye):  # it timed out before this sync began
                return
            died = isinstance(error, PeerLostError) and not channel.close_reason
            if not isinstance(error, CrosscardError) or (waiting and not died):
                raise
            # Its replacement may be next in the queue.
            self._note_death(error)

    def _note_death(self, error: CrosscardError) -> None:
        self._death = self._death or (error, time.monotonic() + min(GRACE, self._waiter.timeout / 2))


def _name(hello: Hello) -> str:
    return f"the receiver (process {hello.location.pid})"
