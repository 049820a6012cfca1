"""The CPU's encoder, with the choice of whether looking for changes pays on this host and link."""

import time
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from crosscard.sync.codec.baseline import Snapshot
from crosscard.sync.codec.cpu.encoder import TorchEncoder
from crosscard.sync.codec.interface import MAX_SHARE, Job
from crosscard.sync.codec.recorder import Recorder
from crosscard.sync.device import Device
from crosscard.sync.format.image import Image
from crosscard.sync.format.manifest import TensorSpec

_TRIAL_WORDS = 8 << 20
_TRIAL_SHARE = 0.04


class Costs(NamedTuple):
    """Seconds of one core."""

    dense: float
    """To copy and sum a word."""
    scan: float
    """To compare a word."""
    change: float
    """To encode a change."""

    def break_even(self, link: float | None, compared: bool) -> float:
        dense = max(self.dense, 2 / link if link else 0.0)
        return min(MAX_SHARE, max(dense - (0.0 if compared else self.scan), 0.0) / self.change)


@cache
def measure_costs() -> Costs:
    device = Device("cpu")
    image = Image([TensorSpec("trial", torch.int16, (_TRIAL_WORDS,))])
    encoder, sink = TorchEncoder(image, device), Recorder(device)
    words, snapshot = np.ones(_TRIAL_WORDS, np.int16), Snapshot(device.empty(image.padded))
    places = np.random.default_rng(0).integers(0, _TRIAL_WORDS, int(_TRIAL_WORDS * _TRIAL_SHARE))

    def seconds(job: Job, changes: int) -> float:
        words[places[:changes]] += 1
        sink.clear()
        started = time.thread_time()
        encoder.encode([(0, torch.from_numpy(words))], sink, job)
        return time.thread_time() - started

    seconds(Job(snapshot), 0)
    # Listing changes has a cost of its own, which a trial with none would miss.
    few, many = len(places) // 8, len(places)
    trials = [(Job(), 0), (Job(snapshot, compare=True), few), (Job(snapshot, compare=True), many)]
    dense, sparse, crowded = (min(seconds(*trial) for _ in range(3)) for trial in trials)
    change = max(crowded - sparse, 1e-6) / (many - few)
    return Costs(dense / _TRIAL_WORDS, (sparse - few * change) / _TRIAL_WORDS, change)


class HostEncoder(TorchEncoder):
    """The CPU's encoder, which goes dense while its measured costs say that is faster."""

    def break_even(self, link: float | None) -> float:
        return measure_costs().break_even(link, compared=True) if self.image.words > _TRIAL_WORDS else MAX_SHARE

    def objection(self, link: float | None, forced: bool, filled: bool) -> str | None:
        # Below the trial's size, measuring would cost more than any choice saves.
        if forced or self.share is None or self.image.words <= _TRIAL_WORDS:
            return None
        worthwhile = measure_costs().break_even(link, compared=False)
        if self.share <= worthwhile * (1.0 if filled else 0.8):  # refilling the snapshot has its price
            return None
        return f"about {self.share:.1%} changed last time, and on this CPU and link deltas pay below {worthwhile:.1%}"


class DenseEncoder(TorchEncoder):
    """For a card whose kernels do not work."""

    def __init__(self, image: Image, device: Device, reason: str) -> None:
        super().__init__(image, device)
        self._reason = reason

    def objection(self, link: float | None, forced: bool, filled: bool) -> str | None:
        return self._reason
