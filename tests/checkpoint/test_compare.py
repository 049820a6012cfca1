"""A model's weights, read back through its loader's trace and compared with a checkpoint's."""

from contextlib import nullcontext

import msgspec
import pytest
import torch
from torch import nn

from crosscard.checkpoint.verify import Comparison, compare
from crosscard.serving import readback
from crosscard.serving.fit import Parts, fit
from crosscard.sync.weights import manifest_of


class Shard(nn.Module):
    """One of two workers. It packs its rows of `q` and `k`, takes its columns of `o`, and doubles `scaled`."""

    def __init__(self, rank, weights):
        super().__init__()
        self.rank = rank
        for name, shape in {"qk": (64, 96), "o": (64, 48), "scaled": (4,), "norm": ()}.items():
            setattr(self, name, nn.Parameter(torch.empty(shape, dtype=torch.bfloat16), requires_grad=False))
        self.load_weights(weights.items())

    def load_weights(self, weights):
        for name, tensor in weights:
            if name in "qk":
                self.qk.chunk(2)["qk".index(name)].copy_(tensor.chunk(2)[self.rank])
            elif name == "o":
                self.o.copy_(tensor.chunk(2, 1)[self.rank])
            elif name != "ignored":
                getattr(self, name).copy_(tensor * 2 if name == "scaled" else tensor)


@pytest.fixture
def weights(monkeypatch):
    monkeypatch.setattr(readback, "_PIECE_BYTES", 128)  # less than a row of `q`, and more than one of a shard of `o`
    torch.manual_seed(0)
    return {name: torch.randn(64, 96) for name in "qko"} | {"scaled": torch.randn(4), "norm": torch.tensor(1.5)}


def compared(shards, weights):
    fits = [fit(shard, manifest_of(weights), Parts(), nullcontext, False) for shard in shards]
    readings = [each for shard, found in zip(shards, fits, strict=True) for each in readback.read_back(shard, found)]
    return compare(weights.items(), msgspec.json.decode(msgspec.json.encode(readings), type=list[readback.Reading]))


def test_each_tensor_is_sorted_by_what_the_workers_hold_and_nothing_is_written(weights):
    shards = [Shard(rank, weights) for rank in (0, 1)]
    before = [{name: each.clone() for name, each in shard.state_dict().items()} for shard in shards]
    found = compared(shards, weights | {"k": -weights["k"], "ignored": torch.ones(1)})
    assert found == Comparison(["q", "o", "norm"], ["k"], absent=["ignored"], unreadable=["scaled"])
    torch.testing.assert_close([dict(shard.state_dict()) for shard in shards], before, rtol=0, atol=0)


@pytest.mark.parametrize(("rank", "held", "place", "name"), [(0, "qk", 0, "q"), (1, "qk", -1, "k"), (1, "o", 77, "o")])
def test_one_bit_on_one_worker_names_its_tensor(weights, rank, held, place, name):
    shards = [Shard(rank, weights) for rank in (0, 1)]
    getattr(shards[rank], held).view(torch.int16).view(-1)[place] ^= 1
    assert compared(shards, weights).different == [name]


def test_values_in_another_order_are_neither_equal_nor_different(weights):
    shards = [Shard(rank, weights) for rank in (0, 1)]
    shards[0].o.copy_(shards[0].o.flip(0))
    found = compared(shards, weights)
    assert (found.different, found.unreadable) == ([], ["o", "scaled"])
