"""FSDP2 modules, sent by calling `Sender` on each of two real gloo ranks."""

import copy
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from crosscard import CrosscardError, Receiver
from tests.sync.pairs import assert_same
from tests.sync.sender.ranks import build


@pytest.fixture(scope="module")
def run():
    """What each rank saw, and what the receiver held after each version."""
    held, versions = build(seed=2).bfloat16(), {}
    with tempfile.TemporaryDirectory(prefix="cc-") as folder, Receiver(f"{folder}/sync", held, 120) as receiver:
        options = {"cwd": Path(__file__).parents[3], "env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}}
        arguments = [f"file://{folder}/store", f"{folder}/sync"]
        ranks = [
            subprocess.Popen(
                [sys.executable, "-m", "tests.sync.sender.ranks", rank, *arguments], stdout=subprocess.PIPE, **options
            )
            for rank in "01"
        ]
        try:
            for _ in range(7):
                try:
                    version = receiver.receive().version
                except CrosscardError:
                    assert [rank.poll() for rank in ranks] == [None, None]
                    continue
                versions[version] = copy.deepcopy(held.state_dict())
                if version == 5:
                    break
            outputs = [rank.communicate(timeout=60)[0].splitlines() for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    seen = [dict(json.loads(line).popitem() for line in lines if line.startswith(b"{")) for lines in outputs]
    return *seen, versions


def test_every_rank_gets_the_report_and_the_receiver_the_whole_model(run):
    leader, follower, versions = run
    assert [leader[label]["mode"] for label in ("first", "second")] == ["dense", "delta"]
    assert all(leader[label] == follower[label] for label in ("first", "second"))
    expected = build(seed=1).state_dict()
    assert_same(expected, versions[1])
    for version in 2, 3, 4:
        expected["1.bias"] += 1
        assert_same(expected, versions[version])


def test_derived_weights_are_gathered_and_compared_with_the_snapshot(run):
    leader, follower, versions = run
    weight = build(seed=1)[1].weight
    assert_same(versions[4] | {"1.weight": weight + weight @ weight * 0.3}, versions[5])
    assert leader["derived"] == follower["derived"] == leader["second"] | {"version": 5}


def test_tied_shards_travel_once(run):
    assert run[0]["first"]["dense_bytes"] == 8 + 2 * (301 * 64 + 64 * 64 + 64)


def test_a_sharded_stream_may_begin_with_a_plain_tensor(run):
    leader, follower, _ = run
    assert leader["stream"]["version"] == 3 and follower["stream"] == leader["stream"]


@pytest.mark.parametrize(
    ("label", "kind", "words"),
    [
        ("no receiver", "DeadlineError", "0 came"),
        ("offloaded", "UsageError", "storage of 'bias' has been freed"),
        ("misfit", "MismatchError", "'extra'"),
        ("failing stream", "KeyError", "own fault"),
    ],
)
def test_a_failure_is_the_same_on_every_rank_and_the_ranks_stay_in_step(run, label, kind, words):
    for rank in run[:2]:
        assert rank[label]["kind"] == kind and words in rank[label]["text"]
        assert (rank["last"]["version"], rank["last"]["mode"]) == (4, "dense")
