"""The two halves of a codec: an encoder turns tensors into frames, and a writer turns frames into weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch

from crosscard.sync.codec.baseline import Baseline
from crosscard.sync.codec.recomputed import Recomputed
from crosscard.sync.device import Device, Event
from crosscard.sync.format.checksum import Totals
from crosscard.sync.format.frames import MAX_DELTA_BLOCKS
from crosscard.sync.format.image import Image
from crosscard.sync.messages import Frame, Holding

MAX_SHARE = 0.4
"""Past this share of changed words, a delta's 4 bytes a change save too little against 2 bytes a word."""


class Sink(Protocol):
    """Where an encoder's frames go; see `Outlet`."""

    @property
    def buffers(self) -> Sequence[torch.Tensor]: ...
    def acquire(self) -> int: ...
    def give_back(self, slot: int) -> None: ...
    def ship(self, frame: Frame, encoded: Event) -> None: ...
    def wait(self, event: Event) -> None: ...


class Job(NamedTuple):
    """How to encode one version, or one repair."""

    baseline: Baseline | None = None
    """Brought up to date with whatever is sent."""
    compare: bool = False
    xor: bool = False
    checksum: bool = True
    limit: float = MAX_SHARE
    """The share of changed words above which a part goes dense."""
    packed: bool = False
    """Deltas are packed on their way, which is slow enough to want more and smaller frames to overlap."""
    repair: bool = False
    """Some entries of the last version again, which says nothing of how much a version changes."""
    finite: bool = False
    """Look for NaNs and infinities, after the cast. Where a baseline is compared with, it must hold none."""
    lean: bool = False
    """Use little memory, and keep none: the weights are derived, because their trainer has none to spare."""

    def without_baseline(self) -> "Job":
        return self._replace(baseline=None, compare=False)

    @property
    def kind(self) -> Literal["delta", "xor"]:
        return "xor" if self.xor else "delta"


@dataclass
class Tally:
    """What an encoder found in one job."""

    changes: int = 0
    deltas: int = 0
    """Frames that were not dense."""
    not_finite: tuple[str, ...] = ()
    """For a `finite` job, the entries that hold a NaN or an infinity."""

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.changes + other.changes, self.deltas + other.deltas, self.not_finite + other.not_finite)


def ship_unchanged(blocks: range, sink: Sink) -> int:
    """Send empty deltas, so that the receivers still verify these blocks. Returns their number."""
    firsts = blocks[::MAX_DELTA_BLOCKS]
    for first in firsts:
        sink.ship(Frame(sink.acquire(), "delta", first, min(MAX_DELTA_BLOCKS, blocks.stop - first), 0), None)
    return len(firsts)


class Encoder(ABC):
    """Turns the tensors of an image into frames, and sums them on the way."""

    def __init__(self, image: Image, device: Device) -> None:
        self.image, self.device = image, device

    @abstractmethod
    def encode(self, entries: Iterable[tuple[int, torch.Tensor]], sink: Sink, job: Job) -> Tally:
        """Ship these entries, reading each tensor before asking for the next."""

    def encode_resident(self, tensors: Mapping[str, torch.Tensor], places: object, sink: Sink, job: Job) -> Tally:
        """Ship every entry from tensors that stay put. `places` is the same object for as long as none has moved."""
        return self.encode(enumerate(tensors[entry.name] for entry in self.image.entries), sink, job)

    def encode_recomputed(self, baseline: Recomputed, sink: Sink, job: Job) -> Tally:
        """Ship the changes of the baseline's entries. The unchanged ones are not read, and keep their checksums."""
        tally = Tally()
        for blocks in baseline.ranges(baseline.unchanged):
            tally.deltas += ship_unchanged(blocks, sink)
        entries = ((index, new.tensor()) for index, (_, new) in baseline.recipes.items())
        return tally + self.encode(entries, sink, job._replace(baseline=baseline, compare=True))

    @abstractmethod
    def totals(self, sink: Sink) -> Totals:
        """Each entry's checksum, once the device has read the last of the weights."""

    def objection(self, link: float | None, forced: bool, filled: bool) -> str | None:
        """Why not to look for changes. `link` is the slowest collective's speed, if any receiver uses one."""
        return None

    def break_even(self, link: float | None) -> float:
        """The share of changed words above which a part that has been compared is cheaper dense."""
        return MAX_SHARE


class Writer(ABC):
    """Applies frames to a receiver's memory through its routes, and sums what is there."""

    holding: Holding

    @abstractmethod
    def write(self, frame: Frame, payload: torch.Tensor, measure: bool) -> None:
        """Apply a frame, and if asked, `measure` its blocks."""

    @abstractmethod
    def measure(self, first: int, blocks: int) -> None:
        """Read these blocks' checksums from the live weights."""

    @abstractmethod
    def totals(self, wait: Callable[[Event], None]) -> Totals:
        """Each region's checksum, once every write is done."""
