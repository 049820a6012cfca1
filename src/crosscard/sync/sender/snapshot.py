"""The rule for when the sender can spare the memory for a copy of the last version."""

import contextlib

import torch

from crosscard.errors import ResourceError
from crosscard.sync.codec.baseline import Baseline, Snapshot
from crosscard.sync.device import Device
from crosscard.sync.host_memory import available_host_memory

_MARGIN = 0.10
"""The share of a card left free beyond the trainer's peak, for fragmentation and longer batches."""
_TRAINING_COPIES = 8
"""fp32 weights, gradients and Adam's two moments, against a 16-bit snapshot."""
_ACTIVATIONS = 0.4
"""The share of a card assumed for them, until a step has been seen."""
_HOST_MARGIN = 1 << 30


class SnapshotPolicy:
    """Takes the memory for a snapshot when it can be spared, and gives it back when it no longer can."""

    def __init__(self, size: int, device: Device, forced: bool) -> None:
        self._size, self._device, self._forced = size, device, forced
        self.data: torch.Tensor | None = None
        self._peak_without = 0
        self._dropped = ""

    @property
    def baseline(self) -> Baseline | None:
        """The snapshot, if there is one. It stays valid after a `drop`, for as long as the caller keeps it."""
        return None if self.data is None else Snapshot(self.data)

    def drop(self) -> None:
        self.data = None

    def take(self, seen_a_step: bool) -> str | None:
        """Allocate the snapshot, or say why not."""
        if not self._forced:
            if self._device.is_card and not seen_a_step and not self._plainly_fits():
                return "the first sync is dense, and the snapshot waits until a training step has shown its peak memory"
            if self._device.is_card:
                self._peak_without = self._device.memory().peak
            if shortage := self._shortage(margins=1.0):
                return self._dropped + shortage
        # The host grants any amount, and kills the process when it is used.
        if self._device.is_card or available_host_memory() >= self._size:
            with contextlib.suppress(RuntimeError):  # the CPU's allocator raises nothing more specific
                self.data = self._device.empty(self._size)
        if self.data is None:
            reason = f"{self._device.where} has no room for the snapshot's {_mib(self._size)}"
            if self._forced:
                raise ResourceError(f"delta=True, but {reason}. Use delta='auto' or False.")
            return reason
        self._dropped = ""
        return None

    def review(self) -> None:
        """Drop the snapshot if the margin is gone. Half must go first, or it would be taken and dropped in turn."""
        if self.data is not None and not self._forced and self._shortage(margins=0.5):
            self.data = None
            self._dropped = "the snapshot was dropped: "

    def _plainly_fits(self) -> bool:
        """Whether the card would have room for it even beside full training, whose memory has not shown yet."""
        memory = self._device.memory()
        spare = min(memory.usable, memory.total) - memory.peak
        return spare >= (1 + _TRAINING_COPIES) * self._size + memory.total * _ACTIVATIONS

    def _shortage(self, margins: float) -> str | None:
        held = self.data is not None
        if self._device.is_card:
            memory = self._device.memory()
            # A peak from before the snapshot was taken does not include it.
            peak = max(memory.peak - self._size, self._peak_without) if held else memory.peak
            # Some Intel drivers call the whole card free, which would count this process's memory twice.
            spare, margin = min(memory.usable, memory.total) - peak, memory.total * _MARGIN * margins
        else:
            spare, margin = available_host_memory() + held * self._size, _HOST_MARGIN * margins
        if spare >= self._size + margin:
            return None
        return (
            f"a snapshot needs {_mib(self._size)} and a margin of {_mib(margin)}, "
            f"and {self._device.where} has {_mib(max(spare, 0))} to spare"
        )


def _mib(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"
