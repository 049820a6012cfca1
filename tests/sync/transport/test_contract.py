"""What a sync must do over every transport. `test_interface` holds the transports themselves to their interface."""

import os
import subprocess
import sys
import time

import pytest
import torch

from crosscard import PeerLostError, Sender
from crosscard.sync.sender import peer
from tests.ports import free_port
from tests.sync.conftest import CARD
from tests.sync.pairs import model, noise, nudge
from tests.sync.remote import Remote, digest

NATIVE = {"cuda": "nccl", "xpu": "xccl"}[CARD]
CASES = [
    ("shm", "cpu"),
    pytest.param(("tls", "cpu"), marks=pytest.mark.slow),
    pytest.param(("gloo", "cpu"), marks=pytest.mark.slow),
    pytest.param(("shm", CARD), marks=pytest.mark.gpu),
    pytest.param(("tls", CARD), marks=pytest.mark.gpu),
    pytest.param(("gloo", CARD), marks=pytest.mark.gpu),
    pytest.param((NATIVE, CARD), marks=pytest.mark.gpu),
]


class Link:
    """A sender here, and receivers in processes of their own."""

    def __init__(self, transport, device):
        self.transport, self.device = transport, device
        self.address = f"tcp://127.0.0.1:{free_port()}"
        self.sender = Sender(self.address, transport=transport, delta=True, timeout=60)
        self.remotes = []

    def add(self):
        env, device = {}, self.device
        if self.transport in ("nccl", "xccl") and torch.accelerator.device_count() > 1:
            device = f"{device}:1"
        elif self.transport == "nccl":  # two ranks may share a card if they seem to be on different hosts
            env = {"NCCL_HOSTID": f"receiver-{len(self.remotes)}"}
        self.remotes.append(Remote(self.address, device, env))
        self.sender.receivers = len(self.remotes)
        return self.remotes[-1]

    def hold(self, layout, **arguments):
        for remote in self.remotes:
            remote.ask("hold", layout=layout, **arguments)

    def sync(self, weights):
        for remote in self.remotes:
            remote.tell("receive")
        report = self.sender.send(weights)
        self.answers = [remote.answer() for remote in self.remotes]
        assert [answer["version"] for answer in self.answers] == [report.version] * len(self.remotes)
        assert all(path.startswith(self.transport) for path in report.paths)
        return report


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def link(request):
    if request.param[0] == "xccl" and torch.xpu.device_count() < 2:
        pytest.skip("needs two cards")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"NCCL_HOSTID": "sender", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}.items():
            if torch.cuda.device_count() == 1:
                patch.setenv(name, value)
        link = Link(*request.param)
        link.add()
        yield link
        link.sender.close()
        assert [remote.finish() for remote in link.remotes] == [0] * len(link.remotes)


def test_dense_then_deltas_arrive_exactly(link):
    weights = model(link.device)
    link.hold("model")
    assert link.sync(weights).mode == "dense"
    for step, share in enumerate([0.01, 0.0, 0.2, 1.0, 0.001]):
        changed = nudge(weights, share, seed=step)
        report = link.sync(weights)
        assert link.answers[0]["digest"] == digest(weights)
        assert report.mode == ("dense" if share == 1 else "delta")
        assert round(report.changed * report.dense_bytes / 2) == changed
        assert (report.verified, report.repaired) == ("weights", ())


def test_a_tensor_larger_than_the_ring(link):
    weights = {"large": noise((70_000_001,), device=link.device)}
    link.hold("large")
    link.sync(weights)
    weights["large"][::100] = 1
    report = link.sync(iter(weights.items()))
    assert link.answers[0]["digest"] == digest(weights)
    assert report.mode == "delta"
    assert report.wire_bytes <= 4.5 * 700_001


def test_a_slow_link_gets_packed_frames(link, monkeypatch):
    if link.transport == "shm":
        pytest.skip("shared memory is never packed")
    monkeypatch.setattr(peer, "SLOW_LINK", float("inf"))
    weights = model(link.device)
    link.hold("model")
    link.sync(weights)
    for step in range(2):
        changed = nudge(weights, 0.02, seed=step)
        report = link.sync(weights)
        assert link.answers[0]["digest"] == digest(weights)
        assert report.wire_bytes < 2 * changed
        assert report.repaired == ()


def test_drift_in_the_receiver_is_repaired(link):
    weights = model(link.device)
    link.hold("model")
    link.sync(weights)
    link.remotes[0].ask("spoil", name="down")
    assert link.sync(weights).repaired == ("down",)
    assert link.answers[0]["digest"] == digest(weights)


def test_a_failing_stream_fails_both_sides_and_the_next_sync_is_dense(link):
    weights = model(link.device)
    link.hold("model")
    link.sync(weights)

    def failing():
        yield "embed", weights["embed"]
        raise KeyError("the trainer's own fault")

    link.remotes[0].tell("receive")
    with pytest.raises(KeyError):
        link.sender.send(failing())
    assert "the trainer's own fault" in link.remotes[0].answer()["error"]
    nudge(weights, 0.01)
    assert link.sync(weights).mode == "dense"
    assert link.answers[0]["digest"] == digest(weights)


def test_a_late_receiver_gets_a_dense_sync_and_its_death_is_survived(link):
    weights = model(link.device)
    link.hold("model")
    link.sync(weights)
    late = link.add()
    late.ask("hold", layout="model")
    assert link.sync(weights).dense_reason == "a receiver's version is unknown"
    nudge(weights, 0.01)
    assert link.sync(weights).mode == "delta"
    assert [answer["digest"] for answer in link.answers] == [digest(weights)] * 2

    def killing():
        yield "embed", weights["embed"]
        late.process.kill()
        yield from list(weights.items())[1:]

    for remote in link.remotes:
        remote.tell("receive")
    started = time.monotonic()
    with pytest.raises(PeerLostError, match=str(late.process.pid)):
        link.sender.send(killing())
    assert time.monotonic() - started < 30  # well before the deadline
    link.remotes.remove(late)
    late.finish()
    link.sender.receivers = 1
    assert link.remotes[0].answer()["kind"] == "PeerLostError"
    link.sync(weights)
    assert link.answers[0]["digest"] == digest(weights)


def test_no_default_process_group_is_made(link):
    link.hold("model")
    link.sync(model(link.device))
    assert not torch.distributed.is_initialized()


def test_importing_crosscard_imports_no_torch():
    code = "import crosscard, crosscard.cli, sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=os.environ, timeout=60).returncode == 0
