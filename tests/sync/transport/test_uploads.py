"""Uploads to an XPU, over a stand-in for the card whose copies can stall or fail."""

import contextlib
import gc
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from crosscard import DeadlineError
from crosscard.link.waiting import Waiter
from crosscard.sync.device import Device
from crosscard.sync.format.frames import SLOT_BYTES
from crosscard.sync.receiver import inlet
from crosscard.sync.transport import bridge
from crosscard.sync.transport.bridge import Bridge
from crosscard.sync.transport.ring import RING_BYTES
from tests.sync.pairs import Pair, assert_same, noise
from tests.waiting import wait_until


class Card(Device):
    """`log` gets each stream that a thread enters, and each copy."""

    def __init__(self):
        self.where, self.is_card = torch.device("xpu", 0), True
        self.log, self.running, self.error = [], threading.Event(), None
        self.running.set()

    def record_event(self):
        return None

    def side_stream(self, after, name="transfers"):
        self.log.append((name, after))
        return contextlib.nullcontext()

    def empty(self, size, dtype=torch.uint8):
        card = self

        class Memory(torch.Tensor):
            def copy_(self, source, non_blocking=False):
                if not isinstance(source, Memory) and source.shape == self.shape:
                    card.running.wait()
                    card.log.append((len(source), "staged" if non_blocking else "direct"))
                if card.error:
                    raise card.error
                return super().copy_(source)

        return torch.zeros(size, dtype=dtype).as_subclass(Memory)


@pytest.fixture
def card(monkeypatch):
    card = Card()
    monkeypatch.setattr(bridge, "pin", lambda *_: lambda: card.log.append("unpinned"))
    yield card
    card.running.set()


def bridge_to(card, timeout=30):
    return Bridge(noise((2 * SLOT_BYTES,), torch.uint8), card, Waiter(timeout))


def test_uploads_queue_up_without_blocking_and_run_in_order(card):
    uploads = bridge_to(card)
    card.running.clear()
    uploads.fetch(1, 100, "slot 1 was read")
    uploads.fetch(0, 200, "slot 0 was read")
    assert not (uploads.fetched(0) or uploads.fetched(1))
    card.running.set()
    assert uploads.upload(0, 200, None) is None
    assert card.log == [
        ("uploads", "slot 1 was read"),
        (100, "direct"),
        ("uploads", "slot 0 was read"),
        (200, "direct"),
    ]
    assert uploads.buffers[1][:101].tolist() == [*uploads.host[1][:100].tolist(), 0]
    uploads.close()
    assert card.log[-1] == "unpinned"


def test_a_stuck_upload_meets_the_deadline_and_keeps_the_ring_pinned(card, monkeypatch):
    monkeypatch.setattr(bridge, "GRACE", 0.1)
    uploads = bridge_to(card, timeout=0.1)
    card.running.clear()
    uploads.fetch(0, 100)
    with pytest.raises(DeadlineError, match="a copy between host memory and xpu:0"):
        uploads.upload(0, 100, None)
    uploads.close()
    del uploads
    gc.collect()
    assert "unpinned" not in card.log
    card.running.set()
    wait_until(lambda: (gc.collect(), "unpinned" in card.log)[1])


@pytest.mark.slow
def test_a_stuck_upload_does_not_keep_the_process():
    script = f"""
import {__name__} as t
t.bridge.pin = lambda *_: lambda: None
card = t.Card()
card.running.clear()
t.bridge_to(card).fetch(0, 100)
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3], check=True, timeout=120)


def test_a_failed_upload_raises_in_the_caller(card):
    uploads = bridge_to(card)
    card.error = RuntimeError("UR_RESULT_ERROR_DEVICE_LOST")
    uploads.fetch(0, 100)
    with pytest.raises(RuntimeError, match="DEVICE_LOST"):
        uploads.upload(0, 100, None)


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_a_sync_larger_than_the_ring(address, card, monkeypatch, transport):
    monkeypatch.setattr(inlet, "Bridge", lambda ring, _, waiter: Bridge(ring, card, waiter))
    sent, held = ({"w": noise((RING_BYTES // 2 + SLOT_BYTES,), seed=seed)} for seed in (0, 1))
    with Pair(address, held, transport=transport, delta=False) as pair:
        assert pair.sync(sent).repaired == ()
    assert_same(sent, held)
    assert card.log.count((SLOT_BYTES, "direct")) == sent["w"].nbytes // SLOT_BYTES


def test_through_buffers_the_ring_is_free_at_once_and_a_buffer_when_its_upload_ends(card, monkeypatch):
    monkeypatch.setenv("CROSSCARD_PIN", "0")
    monkeypatch.setattr(card, "host_empty", lambda size: torch.zeros(size, dtype=torch.uint8))
    ended = threading.Event()
    monkeypatch.setattr(card, "record_event", lambda: SimpleNamespace(query=ended.is_set))
    uploads = bridge_to(card, timeout=0.5)
    uploads.fetch(0, 100)
    assert uploads.ring_is_read(uploads.upload(0, 100, None)) is None
    uploads.fetch(1, 100)
    with pytest.raises(DeadlineError):
        uploads.fetch(0, 100)
    ended.set()
    uploads.fetch(0, 100)
    uploads.close()
