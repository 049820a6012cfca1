"""When the snapshot's memory can be spared. Only the card's memory figures are stood in for."""

from itertools import accumulate, pairwise

import pytest
import torch

from crosscard import ResourceError
from crosscard.sync.device import CardMemory
from crosscard.sync.format.image import BLOCK
from crosscard.sync.sender import snapshot as snapshot_module
from crosscard.sync.sender.snapshot import SnapshotPolicy
from tests.sync.pairs import Pair, assert_same, model, noise, nudge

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


def entries_of(*gibs):
    starts = list(accumulate((int(size * GIB) // BLOCK for size in gibs), initial=0))
    return {index: range(*ends) for index, ends in enumerate(pairwise(starts))}


def test_no_allocation_reaches_the_arc_a_series_cap():
    card, sizes = Card(peak=1), []
    card.empty = lambda size: sizes.append(size / GIB) or Card.empty(card, size)
    assert SnapshotPolicy(9 * GIB, card, False, entries_of(1, 0.5, 1, 3, 0, *[0.5] * 7)).take(True) is None
    assert sizes == [1.5, 1, 3, 2, 1.5]


def test_the_entries_that_fit_are_kept_and_fewer_when_training_grows():
    snapshot = SnapshotPolicy(10 * GIB, card := Card(peak=13), False, entries_of(6, 2, 1, 1))
    assert snapshot.take(seen_a_step=True) is None
    assert snapshot.left_out == [0]
    assert snapshot.shortage.endswith("needs 10,240 MiB and a margin of 2,048 MiB, and xpu:0 has 7,168 MiB to spare")
    card.peak = 15.5 + 4
    snapshot.review()
    assert snapshot.data is None
    for _ in range(2):  # the peak still includes the first snapshot, which must not count against the second
        assert snapshot.data is not None or snapshot.take(seen_a_step=True) is None
        snapshot.review()
        assert snapshot.left_out == [0, 2, 3]


def test_a_sliver_is_not_worth_taking():
    snapshot = SnapshotPolicy(10 * GIB, Card(peak=13), False, entries_of(9.5, 0.5))
    assert "needs 10,240 MiB" in snapshot.take(seen_a_step=True)
    assert snapshot.data is None


@pytest.mark.parametrize("stream", [False, True])
def test_a_snapshot_in_parts_with_a_gap(address, device, stream, monkeypatch):
    monkeypatch.setattr(snapshot_module, "PART_BYTES", BLOCK)
    monkeypatch.setattr(SnapshotPolicy, "_spare", lambda self: (4 * BLOCK, 0))  # for all but `down`
    sizes = {"embed": 8000, "q": 4096, "down": 9000, "bias": 5}
    weights, held = ({name: noise((size,), device=device, seed=n) for name, size in sizes.items()} for n in (0, 1))
    with Pair(address, held) as pair:
        for step in range(3):
            changed = nudge({name: each for name, each in weights.items() if name != "down"}, 0.01, seed=step)
            nudge({"down": weights["down"], "q": held["q"]}, 0.01, seed=step + 9)
            report = pair.sync(iter(weights.items()) if stream and step else weights)
            assert_same(weights, held)
        assert (report.mode, report.repaired) == ("delta", ("q",))
        assert report.dense_reason.startswith("'down' (0 MiB) went whole, as a snapshot needs")
        assert round(report.changed * (report.dense_bytes - weights["down"].nbytes) / 2) == changed
        assert weights["down"].nbytes < report.wire_bytes < report.dense_bytes
