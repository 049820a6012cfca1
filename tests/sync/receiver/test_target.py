"""The manual's target, as a reader would copy it."""

import re

import pytest
import torch

from crosscard import MismatchError
from tests.sync.pairs import Pair, assert_same, noise, nudge


@pytest.fixture
def shards(pytestconfig):
    section = (pytestconfig.rootpath / "docs/internals/extending.md").read_text().partition("## Writing a target")[2]
    names = {}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    return [names["FusedShard"](rank) for rank in range(2)]


def test_it_takes_dense_versions_and_deltas(address, shards):
    weights = {"gate": noise((8, 16)), "up": noise((8, 16), seed=1)}
    with Pair(address, *shards, delta=True) as pair:
        for mode in "dense", "delta":
            assert nudge(weights, 0.1)
            report = pair.sync(weights)
            assert (report.mode, report.verified, report.repaired) == (mode, "weights", ())
            halves = zip(*(shard.gate_up.split(4) for shard in shards), strict=True)
            assert_same(weights, dict(zip(weights, map(torch.cat, halves), strict=True)))


def test_it_refuses_another_model(address, shards):
    with Pair(address, shards[0]) as pair, pytest.raises(MismatchError, match="holds gate and up") as caught:
        pair.sync({"gate": noise((8, 16))})
    assert not caught.value.weights_touched
