"""What needs two Intel cards. These tests have not run on any: please send the output of `pytest -m intel -rA`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from crosscard import CrosscardError, Sender
from crosscard.cards import take_inventory
from tests.sync.pairs import model, nudge
from tests.sync.remote import Remote, digest

pytestmark = pytest.mark.intel

SHARES = [0, 0.01, 0.1]


@pytest.fixture
def inventory():
    inventory = take_inventory("xpu", os.environ)
    if len(inventory.together) < 2:
        pytest.skip("needs two Intel cards")
    return inventory


@pytest.fixture
def masks(inventory, monkeypatch):
    """The variables of two processes that see one card each."""
    changes = [inventory.show([index]) for index in (0, 1)]
    for name in changes[0]:
        monkeypatch.delenv(name, raising=False)
    return [{name: value for name, value in each.items() if value is not None} for each in changes]


def sync(address, transport, server_device, environments=({}, {})):
    """What the trainer, on its xpu:0, and the server said of each version. Each is a process of its own."""
    trainer_env, server_env = environments
    server = Remote(address, server_device, server_env)
    try:
        server.ask("hold", layout="model")
        for _ in SHARES:
            server.tell("receive")
        done = subprocess.run(
            [sys.executable, "-m", "tests.sync.test_intel", address, transport],
            env={**os.environ, "CROSSCARD_ALLOW_HIDDEN_PEERS": "0", **trainer_env},
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
            timeout=240,
            check=True,
        )
        sent = [json.loads(line) for line in done.stdout.splitlines() if line.startswith(b'{"')]
        print(*sent, sep="\n")
        return sent, [server.answer() for _ in sent]
    finally:
        server.process.kill()


def assert_exact(sent, received, path):
    assert [each.get("mode", each) for each in sent] == ["dense", "delta", "delta"]
    assert [each["digest"] for each in received] == [each["digest"] for each in sent]
    assert [each["paths"] for each in sent] == [[path]] * len(SHARES)


def test_masked_processes_sync_through_the_pinned_ring(address, masks):
    assert_exact(*sync(address, "auto", "xpu:0", masks), "shm (pinned to pinned)")


@pytest.mark.usefixtures("inventory")
def test_xccl_syncs_when_both_processes_see_both_cards(address):
    assert_exact(*sync(address, "xccl", "xpu:1"), "xccl")


def test_xccl_is_refused_across_masks(address, masks):
    for (outcome,) in sync(address, "xccl", "xpu:0", masks):
        assert "xccl could hang" in outcome["error"] and "ZE_AFFINITY_MASK" in outcome["error"]


def train(address, transport):
    weights = model(torch.device("xpu", 0))
    with Sender(address, transport=transport, delta=True) as sender:
        for step, share in enumerate(SHARES):
            nudge(weights, share, seed=step)
            try:
                report = sender.send(weights)
            except CrosscardError as error:
                print(json.dumps({"error": str(error)}), flush=True)
                return
            outcome = {"mode": report.mode, "why": report.dense_reason, "paths": report.paths}
            print(json.dumps({**outcome, "digest": digest(weights)}), flush=True)


if __name__ == "__main__":
    train(*sys.argv[1:])
