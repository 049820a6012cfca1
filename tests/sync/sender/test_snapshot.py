"""When the snapshot's memory can be spared. Only the card's memory figures are stood in for."""

import pytest
import torch

from crosscard import ResourceError
from crosscard.sync.device import CardMemory
from crosscard.sync.sender import snapshot as snapshot_module
from crosscard.sync.sender.snapshot import SnapshotPolicy
from tests.sync.pairs import Pair, assert_same, model, nudge

GIB = 1 << 30


class Card:
    """20 GiB, so the margin is 2 GiB."""

    is_card, where = True, "xpu:0"

    def __init__(self, peak, others=0):
        self.peak, self.others = peak, others

    def memory(self):
        return CardMemory(20 * GIB, int((20 - self.others) * GIB), int(self.peak * GIB))

    def empty(self, size):
        return torch.empty(size, dtype=torch.uint8, device="meta")


def snapshot_on(card, forced=False):
    return SnapshotPolicy(4 * GIB, card, forced)


def refuse(*_):
    raise RuntimeError("refused by the driver")


def test_auto_waits_for_a_training_step():
    snapshot = snapshot_on(Card(peak=1))
    assert "training step" in snapshot.take(seen_a_step=False)
    assert snapshot.data is None
    assert snapshot.take(seen_a_step=True) is None
    assert len(snapshot.data) == 4 * GIB


@pytest.mark.parametrize(
    ("peak", "others", "spare"),
    [(14, 0, None), (14.5, 0, "5,632"), (10, 4, None), (10, 5, "5,120"), (14.5, -14, "5,632")],
    ids=["just fits", "a high peak", "fits beside another process", "another process", "a driver that calls all free"],
)
def test_auto_keeps_a_margin(peak, others, spare):
    snapshot = snapshot_on(Card(peak, others))
    reason = f"a snapshot needs 4,096 MiB and a margin of 2,048 MiB, and xpu:0 has {spare} MiB to spare"
    assert snapshot.take(seen_a_step=True) == (spare and reason)
    assert (snapshot.data is None) == bool(spare)


def test_it_is_dropped_when_half_the_margin_is_gone_and_stays_dropped():
    snapshot = snapshot_on(card := Card(peak=14))
    snapshot.take(seen_a_step=True)
    for card.peak, kept in (14, True), (18, True), (19, True), (19.1, False):
        snapshot.review()
        assert (snapshot.data is not None) == kept
    assert snapshot.take(seen_a_step=True).startswith("the snapshot was dropped: ")


def test_a_peak_that_was_reset_hides_nothing():
    snapshot = snapshot_on(card := Card(peak=14))
    snapshot.take(seen_a_step=True)
    card.peak, card.others = 5, 2
    snapshot.review()
    assert snapshot.data is None
    card.peak, card.others = 14, 0
    assert snapshot.take(seen_a_step=True) is None


def test_a_driver_that_refuses_the_memory_means_a_dense_sync():
    card = Card(peak=1)
    card.empty = refuse
    snapshot = snapshot_on(card)
    assert "no room" in snapshot.take(seen_a_step=True)
    snapshot.review()
    assert snapshot.data is None


def test_a_forced_snapshot_asks_nothing_and_is_never_dropped():
    card = Card(peak=19)
    card.memory = refuse
    snapshot = snapshot_on(card, forced=True)
    assert snapshot.take(seen_a_step=False) is None
    snapshot.review()
    assert snapshot.data is not None
    card.empty = refuse
    with pytest.raises(ResourceError, match="delta=True, but xpu:0 has no room for the snapshot's 4,096 MiB"):
        snapshot_on(card, forced=True).take(seen_a_step=False)


def test_syncs_stay_exact_as_host_memory_comes_and_goes(address, monkeypatch):
    weights, held, modes = model(), model(seed=50), []
    with Pair(address, held) as pair:
        for step, available in enumerate([4 * GIB, 4 * GIB, 0, 0, 4 * GIB, 4 * GIB]):
            monkeypatch.setattr(snapshot_module, "available_host_memory", lambda available=available: available)
            nudge(weights, 0.001, seed=step)
            modes.append(pair.sync(weights).mode)
            assert_same(weights, held)
    assert modes == ["dense", "delta", "delta", "dense", "dense", "delta"]


def test_a_forced_snapshot_that_the_host_cannot_hold_is_refused(address, monkeypatch):
    monkeypatch.setattr(snapshot_module, "available_host_memory", lambda: 0)
    with Pair(address, model(), delta=True) as pair, pytest.raises(ResourceError, match="cpu has no room") as caught:
        pair.sync(model())
    assert not caught.value.weights_touched
