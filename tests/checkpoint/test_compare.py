"""A model's weights, read back through its loader's trace and compared with a checkpoint's."""

from contextlib import nullcontext
from types import SimpleNamespace

import msgspec
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from crosscard.checkpoint.verify import Comparison, compare
from crosscard.model import readback
from crosscard.model.fit import Parts, fit
from crosscard.policy import reading
from crosscard.protocol import Answer, Status
from crosscard.sync.format.manifest import parse_manifest
from crosscard.sync.weights import manifest_of
from tests.commands import crosscard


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
    monkeypatch.setattr(reading, "_PIECE_BYTES", 128)  # less than a row of `q`, and more than one of a shard of `o`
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


def test_a_tensor_of_which_the_workers_hold_only_a_part_is_not_equal(weights):
    found = compared([Shard(0, weights)], weights)
    assert (found.equal, found.absent) == (["norm"], ["q", "k", "o"])


class Server:
    """One worker with a tower, which answers as vLLM's does. It holds an adapter where one is given."""

    workers = 1

    def __init__(self, adapter=None):
        self.model = nn.ModuleDict({"text": nn.Linear(4, 4), "tower": nn.Linear(4, 4, bias=False)})
        self.model.load_weights = lambda pairs: [self.model.get_parameter(name).copy_(each) for name, each in pairs]
        self.weights = {name: each.clone() for name, each in self.model.state_dict().items()}
        self.adapter = adapter

    def ask(self, call):
        found = fit(self.model, parse_manifest(call.manifest), Parts(towers=("tower",)), nullcontext, True, whole=False)
        readings = [*readback.read_back(self.model, found), *readback.gaps(found)]
        return Answer(Status(adapter=self.adapter), readings=readings)


@pytest.mark.parametrize(
    ("left_out", "flags", "adapter", "status", "words"),
    [
        ("", [], False, 0, "Equal: 3 of 3"),
        ("", [], True, 2, "the adapter was not compared"),
        ("tower.weight", [], False, 2, "are not in what was compared:\n  tower.weight"),
        ("text.bias", [], False, 1, "lacks the server's 'text.bias'"),
        ("", ["--exclude", "*.bias"], False, 2, "excluded, and not compared:\n  text.bias"),
        ("", ["--exclude", "*"], False, 2, "hold no tensors"),
    ],
)
def test_verify_says_equal_only_if_it_compared_everything(
    left_out, flags, adapter, status, words, tmp_path, monkeypatch
):
    server = Server(SimpleNamespace(in_use=adapter))
    monkeypatch.setattr("crosscard.cli.verify.server_at", lambda *_: server)
    save_file({name: each for name, each in server.weights.items() if name != left_out}, tmp_path / "model.safetensors")
    ended = crosscard("verify", tmp_path, *flags)
    assert ended.status == status and words in ended.out + ended.err
