"""Receives versions of one image: writes frames into the target, and reports their checksums."""

import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import numpy as np
import torch

from crosscard.errors import MismatchError, ProtocolError
from crosscard.link.channel import Channel
from crosscard.sync.codec import kernel_fault, make_writer
from crosscard.sync.codec.coder import tabulate
from crosscard.sync.codec.interface import Writer
from crosscard.sync.codec.placed import place
from crosscard.sync.device import Device
from crosscard.sync.format.checksum import Totals
from crosscard.sync.format.coding import Coding
from crosscard.sync.format.image import Image
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.format.route import Route
from crosscard.sync.messages import Begin, Commit, Frame, Holding, Ready, Room, Staged, Sums, Tabulate, Tabulated
from crosscard.sync.receiver.assembler import Assembler
from crosscard.sync.receiver.groups import GroupLoader, make_group_loader
from crosscard.sync.receiver.inlet import Inlet
from crosscard.sync.receiver.staging import StagingArea
from crosscard.sync.receiver.target import Group, Target
from crosscard.sync.report import Report
from crosscard.sync.weights import check_loaded

Frames = Iterable[tuple[Frame, torch.Tensor]]


class Subscriber:
    """The receiver's half of each version, from its start to `Commit`. It lasts as long as the image does."""

    def __init__(
        self,
        target: Target,
        device: Device,
        manifest: Sequence[TensorSpec],
        dtypes: Mapping[str, torch.dtype],
        entries: Sequence[TensorSpec],
        coding: Coding | None,
    ) -> None:
        self._target, self._device, self.coding = target, device, coding
        self._has_coding = False
        coded = coding.entries() if coding else []
        manifest, dtypes = [*manifest, *coded], {**dtypes, **{spec.name: spec.dtype for spec in coded}}
        self.image = Image(entries)
        numbers = {entry[:3]: index for index, entry in enumerate(entries)}
        try:
            self._indices = {
                name: numbers[tied_to or name, dtypes[name], shape]
                for name, _, shape, tied_to in manifest
                if name in dtypes
            }
        except KeyError as error:
            raise ProtocolError(f"The sender's image lacks {error}, which this receiver accepted.") from None
        self._routes: Sequence[Route] | None = None
        self._destinations: list[torch.Tensor] = []
        self._addresses: list[int] = []
        self._writer: Writer | None = None
        self._groups: GroupLoader | None = None
        self._holding: Holding | None = None
        """None for a target that loads every version whole."""
        self._told: Holding | None = None
        self._area: StagingArea | None = None
        self.touched = False
        if device.is_card:
            kernel_fault(device.where, "receiver")  # compile now, not while a server is paused

    def stage(self, channel: Channel, inlet: Inlet) -> None:
        """Keep the version's first frames for `receive`. The target is not called, so it may be in use meanwhile."""
        inlet.seconds = {}
        with self._device.side_stream(None, "staging"):  # never behind the server's own work
            self._area = self._area or StagingArea(self.image, self._device)
            channel.send(Room(self._area.size))
            first = channel.next("send the first frame")
            deque(inlet.frames(first, self.image.blocks, self._tabulate, self._area.place), maxlen=0)
            inlet.wait(self._device.record_event())
        channel.send(Staged())

    def receive(self, channel: Channel, inlet: Inlet, begin: Begin) -> Report:
        self._target.check()
        channel.send(Ready())
        message = channel.next("send the first frame")
        self.touched = True
        self._open()
        staged = self._area.take() if self._area else []
        while not isinstance(message, Commit):  # again only for a repair
            started, inlet.seconds = time.perf_counter(), {"upload": inlet.seconds.get("upload", 0) if staged else 0}
            frames = chain(staged, inlet.frames(message, self.image.blocks, self._tabulate))
            if holding := self._holding:
                totals = self._write(holding, inlet, frames, begin.checksum)
            else:
                totals, holding = self._load(inlet, frames, begin.checksum)
            stages = {"upload": inlet.seconds["upload"], "apply": time.perf_counter() - started - inlet.seconds["idle"]}
            reloaded = tuple(self._groups.reloaded) if self._groups else ()
            news = None if holding == self._told else holding
            channel.send(Sums(totals.tobytes(), stages, news, reloaded, self._has_coding))
            self._told, staged = holding, []
            message = channel.next("confirm the version")
        self.touched = False
        return message.report

    def _open(self) -> None:
        routes = self._target.open()
        split = self._target.split() if routes is None else None
        proved = split.coding if split else None
        if self.coding not in (None, proved):
            raise MismatchError(
                "This server's own reload does not give the codes that another server's does. Sync again, which "
                "will send each its own."
            )
        self._has_coding = proved != self.coding
        routes, groups = split[:2] if split and not self._has_coding else (routes, ())
        # A writer keeps addresses, and a storage that was offloaded and brought back has a new one.
        if routes is not self._routes or self._addresses != list(map(torch.Tensor.data_ptr, self._destinations)):
            self._routes = self._writer = self._holding = None
            self._destinations = [] if self._target.follows_moves else [route.destination for route in routes or ()]
            self._addresses = list(map(torch.Tensor.data_ptr, self._destinations))
            self._take_groups(groups)
            if routes is not None:
                self._take_routes(routes, groups)
        if self._groups:
            self._groups.reloaded.clear()

    def _tabulate(self, request: Tabulate) -> Tabulated:
        if self.coding is None:
            raise ProtocolError("The sender asked for a table of codes, and this receiver has no coding.")
        codes, scales = tabulate(self._target.quantise, self.coding, request.peaks, self._device.where)
        return Tabulated(codes.tobytes(), scales.tobytes())

    def _take_groups(self, groups: Sequence[Group]) -> None:
        """Groups outlast a change of routes, as the next version may be a delta."""
        if not groups:
            self._groups = None
        elif self._groups is None or self._groups.groups != groups:
            self._groups = make_group_loader(self.image, self._indices, groups, self._target, self._device)

    def _take_routes(self, routes: Sequence[Route], groups: Sequence[Group]) -> None:
        for route in routes:
            check_loaded(route.name, route.destination)
        fallback = {name: group.reason for group in groups for name in group.names}
        routed = {name: index for name, index in self._indices.items() if name not in fallback}
        self._writer = make_writer(self.image, place(routes, self.image, routed), self._device)
        self._routes, self._holding = routes, self._writer.holding
        if self._groups:
            own, theirs = self._writer.holding, self._groups.holding
            reason = own.dense_reason or theirs.dense_reason
            self._holding = Holding(
                own.regions + theirs.regions, "transfer", reason, own.aliased, fallback, theirs.whole
            )

    def _write(self, holding: Holding, inlet: Inlet, frames: Frames, checksum: bool) -> Totals:
        writer, groups = self._writer, self._groups
        assert writer is not None
        # Where two tensors share memory, a later frame could spoil an earlier one, so all are read back at the end.
        at_end = checksum and holding.aliased
        for frame, payload in frames:
            if frame.kind != "dense" and (self._told is None or holding.dense_reason):
                raise ProtocolError("A delta came for weights that need a dense sync. The next sync will be dense.")
            writer.write(frame, payload, measure=checksum and not at_end)
            if groups:
                groups.write(frame, payload)
        if at_end:
            writer.measure(0, self.image.blocks)
        if groups is None:
            return writer.totals(inlet.wait)
        loaded = groups.finish(inlet.wait)
        return np.concatenate([writer.totals(inlet.wait), loaded])  # which waits for the loads too

    def _load(self, inlet: Inlet, frames: Frames, checksum: bool) -> tuple[Totals, Holding]:
        assembler = Assembler(self.image, self._indices, self._device, checksum)
        tensors = assembler.tensors(frames)
        self._target.load(tensors)
        deque(tensors, maxlen=0)
        inlet.wait(self._device.record_event())
        return assembler.totals, assembler.holding
