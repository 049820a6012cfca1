"""The rule for how much memory the sender can spare for a copy of the last version."""

import contextlib
from collections.abc import Mapping

import torch

from crosscard.errors import ResourceError
from crosscard.sync.codec.baseline import Baseline, SnapshotInParts
from crosscard.sync.device import Device
from crosscard.sync.format.image import BLOCK, blocks_in
from crosscard.sync.host_memory import available_host_memory

PART_BYTES = 2 << 30
"""The Arc A series caps one allocation just under 4 GiB. Only an entry that is larger than this makes a larger part."""
_MARGIN = 0.10
"""The share of a card left free beyond the trainer's peak, for fragmentation and longer batches."""
_TRAINING_COPIES = 8
"""fp32 weights, gradients and Adam's two moments, against a 16-bit snapshot."""
_ACTIVATIONS = 0.4
"""The share of a card assumed for them, until a step has been seen."""
_HOST_MARGIN = 1 << 30
_LEAST_SHARE = 0.1
"""A smaller share of the snapshot saves too little to be worth a card's last free memory."""


class SnapshotPolicy:
    """Takes the memory for a snapshot, or for as many entries as fit, and gives it back when it cannot be spared.

    `entries` has the blocks of each that needs a snapshot, `size` bytes in all. By default there is just one.
    """

    def __init__(self, size: int, device: Device, forced: bool, entries: Mapping[int, range] | None = None) -> None:
        self._size, self._device, self._forced = size, device, forced
        self._entries = {0: range(blocks_in(size))} if entries is None else entries
        self._parts: dict[int, torch.Tensor] = {}
        self._baseline: Baseline | None = None
        self.left_out: list[int] = list(self._entries)
        """The entries that it does not hold."""
        self.shortage: str | None = None
        """Why not, as of the last `take`."""
        self._peak_seen, self._peak_without = -1, 0
        self._dropped = ""

    @property
    def data(self) -> torch.Tensor | None:
        """The first part, if there is a snapshot."""
        return next(iter(self._parts.values()), None)

    @property
    def baseline(self) -> Baseline | None:
        """The snapshot, if there is one. It stays valid after a `drop`, for as long as the caller keeps it."""
        return self._baseline

    def drop(self) -> None:
        if self._parts:
            self._parts, self._baseline, self.left_out = {}, None, list(self._entries)

    def take(self, seen_a_step: bool) -> str | None:
        """Allocate the snapshot or a part of it, or say why not."""
        self.shortage = self._take(seen_a_step) if self._entries else None
        return None if self._parts else self.shortage

    def review(self) -> None:
        """Drop the snapshot if the margin is gone. Half must go first, or it would be taken and dropped in turn."""
        if self._parts and not self._forced:
            spare, margin = self._spare()
            if spare < self._held() + margin / 2:
                self.drop()
                self._dropped = "the snapshot was dropped: "

    def _take(self, seen_a_step: bool) -> str | None:
        chosen, shortage = self._entries, None
        if not self._forced:
            if self._device.is_card and not seen_a_step and not self._plainly_fits():
                return "the first sync is dense, and the snapshot waits until a training step has shown its peak memory"
            spare, margin = self._spare()
            if spare < self._size + margin:
                shortage = (
                    f"a snapshot needs {mib(self._size)} and a margin of {mib(margin)}, "
                    f"and {self._device.where} has {mib(max(spare, 0))} to spare"
                )
                chosen = _fitting(self._entries, (spare - margin) / BLOCK)
                if not chosen or sum(map(len, chosen.values())) * BLOCK < _LEAST_SHARE * self._size:
                    return self._dropped + shortage
        # The host grants any amount, and kills the process when it is used.
        if self._device.is_card or shortage or available_host_memory() >= self._size:
            with contextlib.suppress(RuntimeError):  # the CPU's allocator raises nothing more specific
                self._parts = {part.start: self._device.empty(len(part) * BLOCK) for part in _parts(chosen)}
        if not self._parts:
            reason = f"{self._device.where} has no room for the snapshot's {mib(self._size)}"
            if self._forced:
                raise ResourceError(f"delta=True, but {reason}. Use delta='auto' or False.")
            return reason
        self._baseline, self._dropped = SnapshotInParts(self._parts), ""
        self.left_out = [index for index in self._entries if index not in chosen]
        return shortage

    def _plainly_fits(self) -> bool:
        """Whether the card would have room for it even beside full training, whose memory has not shown yet."""
        memory = self._device.memory()
        spare = min(memory.usable, memory.total) - memory.peak
        return spare >= (1 + _TRAINING_COPIES) * self._size + memory.total * _ACTIVATIONS

    def _held(self) -> int:
        return sum(map(len, self._parts.values()))

    def _spare(self) -> tuple[float, float]:
        """The memory that training leaves, with what the snapshot holds, and how much of it is to stay free."""
        held = self._held()
        if not self._device.is_card:
            return available_host_memory() + held, _HOST_MARGIN
        memory = self._device.memory()
        if memory.peak != self._peak_seen:  # a peak includes the snapshot that was held then, and may have been reset
            self._peak_seen = memory.peak
            self._peak_without = max(memory.peak - held, self._peak_without) if held else memory.peak
        # Some Intel drivers call the whole card free, which would count this process's memory twice.
        return min(memory.usable, memory.total) - self._peak_without, memory.total * _MARGIN


def _fitting(entries: Mapping[int, range], room: float) -> dict[int, range]:
    chosen = {}
    for index, blocks in entries.items():
        if len(blocks) <= room:
            chosen[index] = blocks
            room -= len(blocks)
    return chosen


def _parts(entries: Mapping[int, range]) -> list[range]:
    """Neighbouring entries share an allocation, since no frame spans two."""
    parts: list[range] = []
    for blocks in filter(None, entries.values()):
        if parts and parts[-1].stop == blocks.start and (blocks.stop - parts[-1].start) * BLOCK <= PART_BYTES:
            parts[-1] = range(parts[-1].start, blocks.stop)
        else:
            parts.append(blocks)
    return parts or [range(0)]


def mib(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"
