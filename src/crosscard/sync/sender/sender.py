"""The trainer's end of a sync."""

import dataclasses
import os
import time
from collections.abc import Iterable, Sequence
from typing import Any, Literal, get_args

import torch

from crosscard.errors import PeerLostError, ResourceError, UsageError
from crosscard.sync.control.messages import TransportName
from crosscard.sync.device import Device
from crosscard.sync.format.image import Image
from crosscard.sync.format.manifest import TensorSpec, parse_manifest
from crosscard.sync.report import Report
from crosscard.sync.sender import sharded
from crosscard.sync.sender.outlet import Outlet
from crosscard.sync.sender.peers import Peers
from crosscard.sync.sender.publisher import Delta, Publisher
from crosscard.sync.sender.source import Source, Weights, on_every_rank
from crosscard.sync.side import Side
from crosscard.sync.weights import Survey

Manifest = Iterable[Sequence[Any]]


class Sender(Side):
    """Listens at `address`, and keeps its receivers' weights equal to those it is given.

    `receivers` is the number that a sync waits for; more may join. `timeout` bounds each wait, in seconds.
    After any failure the receivers are dropped: the next `send` waits for them again, and is dense.
    """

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
        self._version = 0
        self._outlet: Outlet | None = None
        self._publisher: Publisher | None = None
        self._survey: Survey | None = None
        self._offered: list[TensorSpec] | None = None
        self._parsed: tuple[list[Sequence[Any]], list[TensorSpec]] = ([], [])
        # Another rank may only be here to gather for rank 0, which holds the address; its weights will tell.
        self._peers = None if sharded.is_other_rank() else Peers(self._address, self._transport, self._waiter)

    @property
    def connected(self) -> int:
        """How many receivers are alive and have accepted the last manifest. Any thread may ask, at any time."""
        linked = list(self._peers.linked) if self._peers else []
        return sum(peer.dtypes is not None and not peer.channel.hung_up() for peer in linked)

    def send(self, weights: Weights, manifest: Manifest | None = None) -> Report:
        """Return once every receiver holds `weights`. Leave them unchanged until then.

        A stream's tensors need stay valid only until the next is asked for, and it is always run to its end. With a
        `manifest` of `(name, dtype, shape)` rows, a stream that does not fit is refused before any write.
        Sharded (FSDP2) weights are sent by calling this on every rank.
        """
        started = time.perf_counter()
        source = Source(weights)

        def send() -> Report | None:
            source.inspect(self._survey, look_ahead=self._peers is None)
            return None if source.only_gathers else self._send(source, manifest, started)

        return on_every_rank(source, lambda: self._call(send))

    def send_source(self, source: Source, manifest: Manifest | None) -> Report:
        """`send`, for an integration that has inspected the weights, and sees to the stream's end and other ranks."""
        return self._call(lambda: self._send(source, manifest, time.perf_counter()))

    def prepare(self, manifest: Manifest, device: torch.device | str) -> None:
        """Connect, and check `manifest` with every receiver, without writing. The weights will come from `device`."""

        def prepare() -> None:
            specs = self._parse(manifest)
            outlet = self._open(torch.device(device))
            with self._use(outlet.device):
                self._agree(self._admit(outlet), outlet, specs, offer_again=True)

        self._call(prepare)

    def disconnect(self) -> None:
        """Drop every receiver. The next sync waits for them again, and is dense."""
        self._waiter.interruption = None
        if self._peers and not self._closed:
            self._call(self._peers.drop)

    def _send(self, source: Source, manifest: Manifest | None, started: float) -> Report:
        self._survey = source.survey
        specs = source.survey.manifest if source.survey else None if manifest is None else self._parse(manifest)
        outlet = self._open(source.device)
        with self._use(outlet.device):
            peers = self._admit(outlet)
            specs, ties = peers.expected() if specs is None else (specs, [])
            publisher = self._agree(peers, outlet, specs)
            connect = time.perf_counter() - started
            entries = source.entries(publisher.image, specs, ties)
            try:
                report = publisher.publish(self._version + 1, source, entries, peers.linked)
            except PeerLostError as error:
                if late := peers.late_receiver_error():
                    raise late from error
                raise
        report = dataclasses.replace(
            report,
            wire_bytes=max(peer.channel.traffic for peer in peers.linked),
            seconds=time.perf_counter() - started,
            stages={"connect": connect, **report.stages},
        )
        self._version += 1
        for peer in peers.linked:
            peer.commit(report)
        outlet.touched = False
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

    def _admit(self, outlet: Outlet) -> Peers:
        self._peers = self._peers or Peers(self._address, self._transport, self._waiter)
        self._peers.admit(self.receivers, outlet)
        return self._peers

    def _agree(self, peers: Peers, outlet: Outlet, manifest: list[TensorSpec], offer_again: bool = False) -> Publisher:
        if manifest != self._offered:
            for peer in peers.linked:  # each starts afresh, even where the image stays the same
                peer.forget_version()
        elif self._publisher and not offer_again and all(peer.dtypes is not None for peer in peers.linked):
            return self._publisher
        entries = peers.negotiate(manifest)
        self._offered = manifest
        if self._publisher is None or self._publisher.image.entries != entries:
            self._publisher = None  # frees the old snapshot first
            self._publisher = Publisher(Image(entries), outlet, self._delta, self._checksum)
        return self._publisher

    def _abandon(self, error: BaseException) -> bool:
        if self._peers:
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
            self._peers.close()
        self._free()
