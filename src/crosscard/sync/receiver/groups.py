"""Brings a target the tensors that it loads itself, and of those only the groups that have changed."""

import contextlib
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import torch

from crosscard.errors import ProtocolError
from crosscard.sync.codec import make_writer
from crosscard.sync.codec.placed import place
from crosscard.sync.device import Device, Event
from crosscard.sync.format.checksum import Totals
from crosscard.sync.format.image import BLOCK, Image, blocks_in
from crosscard.sync.format.route import Route
from crosscard.sync.messages import Frame, Holding
from crosscard.sync.receiver.assembler import Assembler
from crosscard.sync.receiver.staging import spare_memory
from crosscard.sync.receiver.target import Group, Target

_BATCH_BYTES = 256 << 20
"""A call of a loader has a cost of its own, so groups wait for each other, up to this much or the memory to spare."""

Wait = Callable[[Event], None]


class GroupLoader(ABC):
    """Takes every frame, like a writer. A group counts as changed when its checksums are not those last loaded."""

    holding: Holding

    def __init__(self, image: Image, indices: Mapping[str, int], groups: Sequence[Group], target: Target, room: int):
        self.groups = groups
        self._image, self._target, self._batch_limit = image, target, min(room, _BATCH_BYTES)
        self._indices = {name: indices[name] for group in groups for name in group.names}
        self._held = sorted({index for index in self._indices.values() if image.sizes[index]})
        self._ends = [image.starts[index + 1] - 1 for index in self._held]
        numbers = {index: number for number, index in enumerate(self._held)}
        self._regions = [[numbers[i] for i in map(indices.get, group.names) if i in numbers] for group in groups]
        self._loaded: dict[int, bytes] = {}
        self._batch: dict[str, torch.Tensor] = {}
        self._batch_bytes = 0
        self.reloaded: list[str] = []
        """The tensors that have been loaded since the caller emptied this."""

    def write(self, frame: Frame, payload: torch.Tensor) -> None:
        number = bisect_left(self._ends, frame.first)
        if number < len(self._held) and self._image.starts[self._held[number]] < frame.first + frame.blocks:
            self._write(frame, payload)

    @abstractmethod
    def finish(self, wait: Wait) -> Totals:
        """Load what remains, and return each region's checksum."""

    @abstractmethod
    def _write(self, frame: Frame, payload: torch.Tensor) -> None: ...

    def _offer(self, number: int, totals: Totals, tensor: Callable[[str], torch.Tensor]) -> None:
        """All of this group has arrived."""
        sums = totals[self._regions[number]].tobytes()
        if self._target.least(int(self._loaded.get(number) == sums)):
            return
        self._loaded[number] = sums  # a failure to load ends the connection, and this object with it
        names = self.groups[number].names
        size = sum(self._image.sizes[self._indices[name]] for name in names)
        if self._batch_bytes + size > self._batch_limit:
            self._flush()
        self._batch |= {name: tensor(name) for name in names}
        self._batch_bytes += size
        if self._batch_bytes >= self._batch_limit:
            self._flush()

    def _flush(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, {}, 0
        if batch:
            self.reloaded += batch
            self._target.load_groups(batch)


class Mirror(GroupLoader):
    """Keeps a copy of the groups as the trainer has them, so that they travel as deltas like everything else."""

    def __init__(
        self,
        image: Image,
        indices: Mapping[str, int],
        groups: Sequence[Group],
        target: Target,
        room: int,
        device: Device,
    ) -> None:
        super().__init__(image, indices, groups, target, room)
        entries = sorted(set(self._indices.values()))
        starts = list(accumulate((blocks_in(image.sizes[index]) * BLOCK for index in entries), initial=0))
        if starts[-1] > room:
            raise MemoryError
        memory = device.empty(starts[-1])
        self._views = {
            index: memory[start:][: image.sizes[index]]
            .view(image.entries[index].dtype)
            .view(image.entries[index].shape)
            for index, start in zip(entries, starts, strict=False)
        }
        routes = [Route.whole(name, self._views[index]) for name, index in self._indices.items()]
        self._writer = make_writer(image, place(routes, image, self._indices), device)
        self.holding = self._writer.holding

    def finish(self, wait: Wait) -> Totals:
        totals = self._writer.totals(wait)
        for number in range(len(self.groups)):
            self._offer(number, totals, lambda name: self._views[self._indices[name]].clone())  # a loader may alter it
        self._flush()
        return totals

    def _write(self, frame: Frame, payload: torch.Tensor) -> None:
        self._writer.write(frame, payload, measure=True)


class Passage(GroupLoader):
    """Keeps nothing, so a group must come whole or not at all."""

    def __init__(
        self,
        image: Image,
        indices: Mapping[str, int],
        groups: Sequence[Group],
        target: Target,
        room: int,
        device: Device,
    ) -> None:
        super().__init__(image, indices, groups, target, room)
        self._device = device
        self._assembler = Assembler(image, self._indices, device, checksum=True)
        self._numbers = {name: number for number, group in enumerate(groups) for name in group.names}
        self._arrived: dict[int, dict[str, torch.Tensor]] = {}
        whole = [[self._held[number] for number in numbers] for numbers in self._regions]
        self.holding = Holding(self._assembler.holding.regions, "transfer", None, aliased=False, whole=whole)

    def finish(self, wait: Wait) -> Totals:
        for number, tensors in self._arrived.items():
            missing = next(name for name in self.groups[number].names if name not in tensors)
            raise ProtocolError(f"{min(tensors)!r} came without {missing!r}, and the two are loaded together.")
        self._flush()
        return self._assembler.totals

    def _write(self, frame: Frame, payload: torch.Tensor) -> None:
        if frame.kind != "dense":  # it passes over groups that are unchanged, as their old checksums will show
            return
        for name, tensor in self._assembler.take(frame, payload):
            number = self._numbers[name]
            if number not in self._arrived:
                self._arrived[number] = self._empty_tensors(number)
            self._arrived[number][name] = tensor
            if len(self._arrived[number]) == len(self.groups[number].names):
                self._offer(number, self._assembler.totals, self._arrived.pop(number).__getitem__)

    def _empty_tensors(self, number: int) -> dict[str, torch.Tensor]:
        """No frame brings these."""
        specs = {name: self._image.entries[self._indices[name]] for name in self.groups[number].names}
        return {
            name: self._device.empty(0, spec.dtype).view(spec.shape) for name, spec in specs.items() if not spec.nbytes
        }


def make_group_loader(
    image: Image, indices: Mapping[str, int], groups: Sequence[Group], target: Target, device: Device
) -> GroupLoader:
    room, mirror = target.least(spare_memory(device)), None
    with contextlib.suppress(MemoryError, RuntimeError):  # only CUDA's allocator raises something more specific
        mirror = Mirror(image, indices, groups, target, room, device)
    if target.least(int(mirror is not None)) and mirror:
        return mirror
    return Passage(image, indices, groups, target, room, device)
