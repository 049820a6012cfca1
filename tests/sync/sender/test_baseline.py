"""The sync asks nothing of a baseline but its interface."""

import torch

from crosscard.sync.codec.baseline import Baseline
from crosscard.sync.flat import flat
from crosscard.sync.format.image import BLOCK
from crosscard.sync.sender.snapshot import SnapshotPolicy
from tests.sync.pairs import Pair, assert_same, model, nudge


class Shifted(Baseline):
    """Its blocks are not where the image has them."""

    def __init__(self, data):
        self.data = flat(data)

    def blocks(self, first, count):
        return self.data[(first + 3) * BLOCK :][: count * BLOCK]


def test_another_baseline_serves_deltas_and_repairs(address, device, monkeypatch):
    weights, held = model(device), model(device, seed=50)
    baseline = Shifted(torch.zeros(100 * BLOCK, dtype=torch.uint8, device=device))
    monkeypatch.setattr(SnapshotPolicy, "baseline", property(lambda self: None if self.data is None else baseline))
    with Pair(address, held, delta=True) as pair:
        pair.sync(weights)
        changed = nudge(weights, 0.01)
        nudge({"bias": held["bias"]}, 1.0)
        report = pair.sync(iter(weights.items()))
    assert (report.mode, report.repaired) == ("delta", ("bias",))
    assert round(report.changed * report.dense_bytes / 2) == changed
    assert_same(weights, held)
