"""On the CPU, `auto` follows the costs that it measures."""

import pytest
import torch

from crosscard.sync.codec.cpu import costs, summer
from crosscard.sync.codec.cpu.costs import Costs
from tests.sync.pairs import Pair, assert_same, model, noise, nudge


def test_deltas_are_on_by_default_and_off_on_request(address):
    for options, reason in ({}, None), ({"delta": False}, "delta=False"):
        sent = model()
        with Pair(address, model(seed=50), **options) as pair:
            assert pair.sync(sent).dense_reason == (reason or "the first sync is dense")
            nudge(sent, 0.01)
            report = pair.sync(sent)
        assert (report.mode, report.dense_reason) == ("dense" if reason else "delta", reason)
        assert report.stages.keys() == {"connect", "gather", "encode", "download", "wait", "upload", "apply", "verify"}


def test_auto_stops_comparing_where_it_does_not_pay_and_starts_again(address, monkeypatch):
    monkeypatch.setattr(costs, "measure_costs", lambda: Costs(dense=2e-12, scan=1e-12, change=50e-12))
    sent, held = ({"w": noise((9_000_000,), torch.int16, seed=seed)} for seed in (0, 1))
    reports = []
    with Pair(address, held) as pair:
        for every in 1, 11, 11, 201, 201, 201:
            sent["w"][::every] += 1
            reports.append(pair.sync(sent))
            assert_same(sent, held)
    assert [report.mode for report in reports] == ["dense", "delta", "dense", "dense", "dense", "delta"]
    assert "deltas pay below 2.0%" in reports[2].dense_reason
    assert reports[4].dense_reason == "this sync fills the snapshot"


def test_a_repair_is_not_taken_for_a_step_that_changed_nothing(address, monkeypatch):
    monkeypatch.setattr(costs, "measure_costs", lambda: Costs(dense=2e-12, scan=1e-12, change=50e-12))
    sent, held = ({"w": noise((9_000_000,), torch.int16, seed=seed)} for seed in (0, 1))
    with Pair(address, held) as pair:
        pair.sync(sent)
        sent["w"][::33] += 1
        held["w"][1] ^= 1
        assert pair.sync(sent).repaired == ("w",)
        assert "about 3.0% changed last time" in pair.sync(sent).dense_reason


def test_only_the_parts_that_changed_much_go_dense(address):
    sent, held = ({name: noise((1 << 23,), torch.int16, seed=seed) for name in "ab"} for seed in (0, 1))
    with Pair(address, held, delta=True) as pair:
        pair.sync(sent)
        sent["a"] += 1
        sent["b"][::100] += 1
        report = pair.sync(sent)
    assert_same(sent, held)
    assert report.changed == pytest.approx(0.505, abs=1e-4)
    assert report.wire_bytes == pytest.approx(sent["a"].nbytes * 1.02, rel=0.01)


def test_summing_on_spare_cores_still_catches_drift(address, monkeypatch):
    monkeypatch.setattr(summer, "_has_spare_cores", lambda: True)
    sent, held = ({name: noise((5_000_001,), seed=seed) for name in "ab"} for seed in (0, 1))
    with Pair(address, held, delta=True) as pair:
        assert pair.sync(sent).repaired == ()
        held["b"].view(torch.int16)[3_000_000] ^= 1
        assert pair.sync(sent).repaired == ("b",)
    assert_same(sent, held)
