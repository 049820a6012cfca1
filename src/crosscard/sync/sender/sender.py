"""The trainer's end of a sync."""

import contextlib
import dataclasses
import os
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, get_args

import torch

from crosscard.errors import ResourceError, UsageError
from crosscard.link.listener import Listener
from crosscard.sync.device import Device
from crosscard.sync.format.image import Image
from crosscard.sync.format.manifest import TensorSpec, parse_manifest
from crosscard.sync.messages import Hello, TransportName
from crosscard.sync.report import Report, weaker
from crosscard.sync.sender import sharded
from crosscard.sync.sender.handle import Finish, Handle, send_in_background, send_now
from crosscard.sync.sender.outlet import Outlet
from crosscard.sync.sender.peer import lacking, replica_of
from crosscard.sync.sender.peers import Peers
from crosscard.sync.sender.publisher import Delta, Publisher
from crosscard.sync.sender.rollout import Rollout
from crosscard.sync.sender.source import Source, Weights
from crosscard.sync.sender.versions import next_version
from crosscard.sync.side import Side
from crosscard.sync.weights import Survey

Manifest = Iterable[Sequence[Any]]


class Sender(Side):
    """Listens at `address`, and keeps its receivers' weights equal to those it is given.

    `receivers` is the number that a sync waits for; more may join. `timeout` bounds each wait, in seconds.
    After any failure the receivers are dropped: the next `send` waits for them again, and is dense.
    """

    _name = "Sender"

    def __init__(
        self,
        address: str | os.PathLike[str],
        receivers: int = 1,
        transport: TransportName | Literal["auto"] = "auto",
        delta: Delta = "auto",
        timeout: float = 60,
        *,
        checksum: bool = True,
        token: str | None = None,
    ) -> None:
        super().__init__(address, timeout, token)
        if transport != "auto" and transport not in get_args(TransportName):
            raise UsageError(f"transport is {transport!r}. Choose auto, {', '.join(get_args(TransportName))}.")
        if delta != "auto" and not isinstance(delta, bool):
            raise UsageError(f"delta is {delta!r}. Choose 'auto', True or False.")
        if isinstance(receivers, bool) or not isinstance(receivers, int) or receivers < 1:
            raise UsageError(f"receivers is {receivers!r}. Give a whole number, 1 or more.")
        self.receivers = receivers
        self._transport = None if transport == "auto" else transport
        self._delta, self._checksum = delta, checksum
        self._report: Report | None = None
        self._handle: Handle | None = None
        self._unfinished = False
        self._outlet: Outlet | None = None
        self._publisher: Publisher | None = None
        self._survey: Survey | None = None
        self._offered: list[TensorSpec] | None = None
        self._parsed: tuple[list[Sequence[Any]], list[TensorSpec]] = ([], [])
        self._listener: Listener | None = None
        # Another rank may only be here to gather for rank 0, which holds the address; its weights will tell.
        self._peers = None if sharded.is_other_rank() else self._listen()

    @property
    def _version(self) -> int | None:
        return self._report.version if self._report else None

    @property
    def connected(self) -> int:
        """How many receivers are alive and have accepted the last manifest. Any thread may ask, at any time."""
        return sum(self.replicas.values())

    @property
    def replicas(self) -> Mapping[Hashable, int]:
        """`connected`, for each replica."""
        linked = list(self._peers.linked) if self._peers else []
        return Counter(replica_of(peer) for peer in linked if peer.dtypes is not None and not peer.channel.hung_up())

    def offer_is_due(self, resending: bool = False) -> bool:
        """Whether a receiver has yet to see the manifest, or would answer it otherwise now."""
        linked = self._peers.linked if self._peers else []
        return any(peer.dtypes is None or (peer.has_coding and not resending) for peer in linked)

    def send(self, weights: Weights, manifest: Manifest | None = None, *, version: int | None = None) -> Report:
        """Return once every receiver holds `weights`. Leave them unchanged until then.

        A stream's tensors need stay valid only until the next is asked for, and it is always run to its end. With a
        `manifest` of `(name, dtype, shape)` rows, a stream that does not fit is refused before any write.
        Sharded (FSDP2) weights are sent by calling this on every rank. `version` must grow; by default it is one more
        than the last.
        """
        started = time.perf_counter()
        source = Source(weights)
        return send_now(source, partial(self._inspect_and_capture, source, manifest, version, started))

    def send_async(self, weights: Weights, manifest: Manifest | None = None, *, version: int | None = None) -> Handle:
        """`send`, but return once the weights may change again. The handle's `result` is the report."""
        started = time.perf_counter()
        source = Source(weights)
        self._handle = send_in_background(
            source, partial(self._inspect_and_capture, source, manifest, version, started)
        )
        return self._handle

    def send_source(self, source: Source, manifest: Manifest | None) -> Report:
        """`send`, for an integration that has inspected the weights, and sees to the stream's end and other ranks."""
        return self.capture(source, manifest, next_version(self._version, None))()

    def capture(
        self, source: Source, manifest: Manifest | None, version: int, rollout: Rollout | None = None
    ) -> Finish:
        """The first half of `send_source`, which reads the weights. With a `rollout`, the version is staged."""
        started = time.perf_counter()
        return self._call(lambda: self._capture(source, manifest, version, rollout, started))

    def close(self) -> None:
        """Let a version from `send_async` finish, end any other sync, and let go of peers, address and memory."""
        try:
            self._settle()
        finally:
            super().close()

    def prepare(self, manifest: Manifest, device: torch.device | str, *, resending: bool = False) -> None:
        """Connect, and check `manifest` with every receiver, without writing. The weights will come from `device`.

        With `resending`, the image stays as it is, which `resend` needs.
        """

        def prepare() -> None:
            specs = self._parse(manifest)
            outlet = self._open(torch.device(device))
            with self._use(outlet.device):
                self._agree(self._admit(outlet), outlet, specs, offer_again=True, resending=resending)

        self._settle()
        self._call(prepare)

    def disconnect(self, replica: Hashable | None = None) -> None:
        """Drop every receiver, or those of one replica. The next sync waits for them again, and is dense for them."""
        self._settle()
        self._waiter.interruption = None
        if self._peers and not self._closed:
            self._call(self._peers.drop if replica is None else partial(self._peers.drop_replica, replica))

    @property
    def can_resend(self) -> bool:
        """Whether all of the last version is remembered."""
        return self._publisher is not None and self._publisher.last is not None

    def resend(self, rollout: Rollout) -> None:
        """Send the last version, from the baseline, to the receivers that lack it."""

        def resend() -> None:
            peers, outlet, publisher, report = self._peers, self._outlet, self._publisher, self._report
            if not (peers and outlet and publisher and publisher.last and report):
                raise UsageError("The last version is no longer remembered, so it cannot be sent again.")
            started, size = time.perf_counter(), publisher.image.nbytes
            with self._use(outlet.device), peers.naming_the_late():
                verified = publisher.catch_up(publisher.last._replace(behind=lacking(peers.linked)), rollout)
                whole = dataclasses.replace(report, mode="dense", wire_bytes=size, verified=verified)
                self._commit(peers, outlet, whole, started)

        self._call(resend)

    @contextlib.contextmanager
    def watching(self, watch: Callable[[], object]) -> Iterator[None]:
        """Within this, every wait calls `watch`, which can end it by raising."""
        self._waiter.watch = watch
        try:
            yield
        finally:
            self._waiter.watch = None

    def _settle(self) -> None:
        if self._handle is not None and self._pid == os.getpid():
            self._handle.settle()

    def _inspect_and_capture(
        self, source: Source, manifest: Manifest | None, version: int | None, started: float
    ) -> Finish | None:
        def capture() -> Finish | None:
            source.inspect(self._survey, look_ahead=self._peers is None)
            return None if source.only_gathers else self._capture(source, manifest, number, None, started)

        self._settle()
        number = next_version(self._version, version)
        return self._call(capture)

    def _capture(
        self, source: Source, manifest: Manifest | None, version: int, rollout: Rollout | None, started: float
    ) -> Finish:
        if self._unfinished and self._peers:  # a Ctrl-C came between the two halves of the last sync
            self._peers.drop(KeyboardInterrupt())
        self._survey = source.survey
        specs = source.survey.manifest if source.survey else None if manifest is None else self._parse(manifest)
        outlet = self._open(source.device)
        with self._use(outlet.device):
            # A server's workers join when it is asked to prepare, as only then can they check a manifest.
            peers = self._peers if rollout and self._peers else self._admit(outlet)
            specs, ties = peers.expected() if specs is None else (specs, [])
            publisher = self._agree(peers, outlet, specs)
            connect = time.perf_counter() - started
            entries = source.entries(publisher.image, specs, ties, publisher.codes)
            self._unfinished = True
            with peers.naming_the_late():
                captured = publisher.capture(source, entries, peers.linked, rollout, self._report is not None)

        def finish() -> Report:
            with self._use(outlet.device), peers.naming_the_late():
                if source.released:  # the trainer's own thread needs the interpreter now
                    self._waiter.spin = 0.0
                report = publisher.verify(version, captured)
                stages = {"connect": connect, **report.stages}
                report = self._commit(peers, outlet, dataclasses.replace(report, stages=stages), started)
                if captured.behind:
                    outlet.touched = True  # the others hold the version
                    replicas = tuple(dict.fromkeys(str(replica_of(peer)) for peer in captured.behind))
                    verified = weaker(report.verified, publisher.catch_up(captured, rollout))
                    report = dataclasses.replace(report, caught_up=replicas, verified=verified)
                    report = self._commit(peers, outlet, report, started)
            self._unfinished = False
            return report

        return partial(self._call, finish)

    def _commit(self, peers: Peers, outlet: Outlet, report: Report, started: float) -> Report:
        report = dataclasses.replace(report, seconds=time.perf_counter() - started)
        self._report = report
        outlet.commit(report)
        peers.forget(outlet.lost)
        outlet.lost.clear()
        return report

    def _parse(self, manifest: Manifest) -> list[TensorSpec]:
        if not isinstance(manifest, list):
            return parse_manifest(manifest)
        if not manifest or manifest != self._parsed[0]:
            specs = parse_manifest(manifest)
            self._parsed = (list(manifest), specs)
        return self._parsed[1]

    def _open(self, where: torch.device) -> Outlet:
        if self._outlet is None:
            device = Device(where)
            with self._use(device):
                self._outlet = Outlet(device, self._waiter)
        return self._outlet

    def _listen(self) -> Peers:
        self._listener = Listener(self._address, (Hello,))
        return Peers(self._listener, self._transport, self._waiter)

    def _admit(self, outlet: Outlet) -> Peers:
        self._peers = self._peers or self._listen()
        self._peers.admit(self.receivers, outlet)
        return self._peers

    def _agree(
        self,
        peers: Peers,
        outlet: Outlet,
        manifest: list[TensorSpec],
        offer_again: bool = False,
        resending: bool = False,
    ) -> Publisher:
        if manifest is not self._offered and manifest != self._offered:
            for peer in peers.linked:  # each starts afresh, even where the image stays the same
                peer.forget_version()
        elif self._publisher and not (offer_again or self.offer_is_due()):
            return self._publisher
        entries, codings = peers.negotiate(manifest, self._publisher.codings if self._publisher else (), resending)
        self._offered = manifest
        if self._publisher is None or self._publisher.image.entries != entries:
            self._publisher = None  # frees the old snapshot first
            self._publisher = Publisher(Image(entries), outlet, self._delta, self._checksum, codings)
        return self._publisher

    def _abandon(self, error: BaseException) -> bool:
        self._unfinished = False
        if self._peers:
            self._peers.forget(self._outlet.lost if self._outlet else ())
            self._peers.drop(error)
        if self._outlet is None:
            return False
        touched, self._outlet.touched = self._outlet.touched, False
        if isinstance(error, ResourceError):
            self._free()
        return touched

    def _free(self) -> None:
        outlet, self._outlet, self._publisher = self._outlet, None, None
        if outlet:
            with outlet.device.current():
                outlet.close()

    def _release(self) -> None:
        if self._peers:
            self._peers.drop()
        if self._listener:
            self._listener.close()
        self._free()
