"""What only a real card can show."""

import pytest
import torch

from crosscard.sync.codec import kernel_fault
from crosscard.sync.transport import bridge
from crosscard.sync.transport.pinning import pin
from crosscard.sync.transport.ring import RING_BYTES
from tests.sync.pairs import Pair, assert_same, model, noise, nudge

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_the_kernels_agree_with_the_reference(card, side):
    assert kernel_fault(torch.device(card, 0), side) is None


def test_the_ring_is_pinned(address, card):
    with Pair(address, model(card, seed=50)) as pair:
        assert pair.sync(model(card)).paths == ("shm (pinned to pinned)",)


def test_where_pinning_is_refused_frames_go_through_buffers(address, card, monkeypatch):
    monkeypatch.setattr(bridge, "pin", lambda *_: None)
    sent, held = ({"w": noise((RING_BYTES,), device=card, seed=seed)} for seed in (0, 1))
    with Pair(address, held, delta=True) as pair:
        assert pair.sync(sent).paths == ("shm (buffered to buffered)",)
        sent["w"][::50] = 1
        assert pair.sync(sent).mode == "delta"
    assert_same(sent, held)


def test_uploads_in_threads_as_on_xpu(address, card, monkeypatch):
    monkeypatch.setattr(bridge, "_NEED_UPLOADER", (card,))
    sent, held = ({"w": noise((2 * RING_BYTES,), device=card, seed=seed)} for seed in (0, 1))
    with Pair(address, held, delta=True) as pair:
        for mode in "dense", "delta":
            sent["w"][::50] = 1 + (mode == "delta")
            report = pair.sync(sent)
            assert (report.mode, report.repaired, report.paths) == (mode, (), ("shm (pinned to pinned)",))
            assert_same(sent, held)


def test_a_refused_pin_leaves_no_error_for_the_trainer(card):
    if card != "cuda":
        pytest.skip("only CUDA keeps a last error")
    memory, where = torch.ones(1 << 20, dtype=torch.uint8), torch.device(card, 0)
    unpin = pin(memory, where)
    assert pin(memory, where) is None
    assert torch.ones(3, device=where).sum() == 3
    unpin()


@pytest.mark.parametrize("on_card", ["sender", "receiver", "half of each"])
def test_cpu_and_card_mix(address, card, on_card):
    sent, held = model(card if on_card == "sender" else "cpu"), model(card if on_card == "receiver" else "cpu", 50)
    if on_card == "half of each":
        sent["q"], held["down"] = sent["q"].to(card), held["down"].to(card)
    with Pair(address, held, delta=True) as pair:
        for step in range(3):
            nudge(sent, 0.01, seed=step)
            assert pair.sync(sent).repaired == ()
            assert_same(sent, held)


def test_without_kernels_syncs_are_dense_and_say_why(address, card, monkeypatch):
    monkeypatch.setattr("crosscard.sync.codec.kernel_fault", lambda *_: "no compiler")
    sent, held = model(card), model(card, seed=50)
    held["down"] = held["down"].T.contiguous().T
    with Pair(address, held) as pair:
        for step in range(3):
            nudge(sent, 0.01, seed=step)
            report = pair.sync(sent)
            assert (report.dense_reason, report.verified) == ("no compiler", "weights")
            assert_same(sent, held)


def test_auto_waits_for_a_step_and_drops_the_snapshot_under_pressure(address, card):
    module = torch.get_device_module(card)
    module.empty_cache()
    module.reset_peak_memory_stats()
    sent, held = model(card), model(card, seed=50)
    with Pair(address, held) as pair:
        assert [pair.sync(sent).mode for _ in range(2)] == ["dense", "delta"]  # there is plainly room
    hogs = [
        torch.empty(1 << 28, dtype=torch.uint8, device=card) for _ in range(int(0.7 * module.mem_get_info()[0]) >> 28)
    ]
    hogs.clear()
    module.empty_cache()
    with Pair(address, held) as pair:
        assert [pair.sync(sent).mode for _ in range(3)] == ["dense", "dense", "delta"]
        free, total = module.mem_get_info()
        hogs = [torch.empty(1 << 28, dtype=torch.uint8, device=card) for _ in range(int(free - 0.03 * total) >> 28)]
        hogs.clear()
        pair.sync(sent)
        assert "dropped" in pair.sync(sent).dense_reason
    module.empty_cache()
    module.reset_peak_memory_stats()


def test_a_jump_in_changes_overflows_no_frame(address, card):
    words = torch.randint(-(2**15), 2**15, (300_000_000,), dtype=torch.int16, device=card)
    sent, held = {"w": words}, {"w": torch.zeros_like(words)}
    with Pair(address, held, delta=True) as pair:
        pair.sync(sent)
        for every, stream in (1000, False), (7, False), (1, False), (1000, True), (5, True), (1, True), (90, False):
            words[::every] += 1
            report = pair.sync(iter(sent.items()) if stream else sent)
            assert torch.equal(words, held["w"])
            assert (round(report.changed * len(words)), report.repaired) == (len(words[::every]), ())
            assert every == 1 or report.wire_bytes < 4.1 * len(words[::every]) + 0.01 * words.nbytes


@pytest.mark.parametrize("turned", [False, True])
def test_more_than_2_to_the_31_elements(address, card, turned):
    if torch.get_device_module(card).mem_get_info()[0] < 24e9:
        pytest.skip("needs 24 GB free")
    rows, columns = 2**16 + 3, 2**15 + 8
    sent = {"w": torch.randint(-(2**15), 2**15, (rows, columns), dtype=torch.int16, device=card)}
    held = {"w": sent["w"].new_zeros(columns, rows).T if turned else torch.zeros_like(sent["w"])}
    with Pair(address, held, delta=True) as pair:
        for _ in range(2):
            report = pair.sync(sent)
            assert torch.equal(sent["w"], held["w"])
            sent["w"][:, -1] += 1
    assert (report.mode, report.repaired) == ("delta", ())


def test_a_driver_that_will_not_report_free_memory_still_gets_deltas(address, card, monkeypatch):
    def refuse(*_):
        raise RuntimeError("The device doesn't support querying the available free memory.")

    module = torch.get_device_module(card)
    module.reset_peak_memory_stats()
    monkeypatch.setattr(module, "mem_get_info", refuse)
    with Pair(address, model(card, seed=50)) as pair:
        assert [pair.sync(model(card)).mode for _ in range(2)] == ["dense", "delta"]
