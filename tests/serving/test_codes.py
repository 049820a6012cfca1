"""Servers that quantise layers to fp8 themselves, and are sent the codes. Each must hold what its own load gives."""
# ruff: noqa: F811

import threading
from contextlib import ExitStack

import pytest
import torch
from msgspec.structs import replace
from torch import nn

from crosscard import MismatchError, ProtocolError, UsageError
from crosscard.model.target import ModelTarget
from crosscard.server.worker import Worker
from crosscard.sync.format.coding import CodedLayer, Piece
from crosscard.sync.weights import manifest_of
from tests.serving import servers
from tests.serving.test_behind import request
from tests.serving.test_client import traced_once  # noqa: F401
from tests.sync.adapted import Adapted
from tests.sync.conftest import address, device  # noqa: F401
from tests.sync.pairs import Pair, assert_same
from tests.vllm.fp8 import quantise

SHAPES = {"embed": (256, 64), "q": (128, 64), "bias": (64,), "k": (32, 64), "down": (64, 256)}
LAYERS = {"qk": {"q": 0, "k": 0}, "down": {"down": 1}}
"""The tensors of each quantised layer, with the dim along which workers shard them."""


class Lockstep:
    def __init__(self, size):
        self.size, self._values, self._barrier = size, [0] * size, threading.Barrier(size, timeout=30)

    def least(self, rank, value):
        self._values[rank] = value
        self._barrier.wait()
        least = min(self._values)
        self._barrier.wait()
        return least


class Model(nn.Module):
    """One worker's shard, and its loader. `after` is called with each quantised layer once it is loaded."""

    obstacle, kernel = None, "test"

    def __init__(self, shapes=SHAPES, layers=LAYERS, rank=0, group=None, by_shard=False, dtype=torch.bfloat16):
        super().__init__()
        self.shapes, self.layers, self.rank, self.group = shapes, layers, rank, group or Lockstep(1)
        self.by_shard, self.dtype, self.holds_last_shard = by_shard, dtype, rank == self.group.size - 1
        self.places = {name: layer for layer, names in layers.items() for name in names}
        self.plain = [name for name in shapes if name not in self.places]
        for name in (*layers, *self.plain):
            self.add_module(name.replace(".", "_"), nn.Module())
        for name in self.plain:
            self._layer(name).weight = nn.Parameter(torch.zeros(shapes[name], dtype=dtype), False)
        for name in layers:
            codes = torch.zeros_like(self._created(name), dtype=torch.float8_e4m3fn)
            self._layer(name).weight = nn.Parameter(codes.T, False)
            self._layer(name).weight_scale = nn.Parameter(torch.ones(1), False)
        self.loads, self.tables, self.after = 0, 0, lambda name, layer: None

    def quantise(self, values):
        self.tables += 1
        return quantise(values)

    def least(self, value):
        return self.group.least(self.rank, value)

    def as_created(self):
        stack = ExitStack()
        for name in self.layers:
            layer = self._layer(name)
            stack.callback(layer._parameters.update, dict(layer._parameters))
            layer._parameters.clear()
            layer.weight = nn.Parameter(self._created(name), False)
        return stack

    def load_weights(self, tensors):
        for name, tensor in tensors:
            if name in self.plain:
                self._layer(name).weight.data.copy_(tensor)
                continue
            names = list(self.layers[self.places[name]])
            rows = [len(self._shard(each, torch.empty(self.shapes[each], device="meta"))) for each in names]
            self._layer(self.places[name]).weight.data.split(rows)[names.index(name)].copy_(self._shard(name, tensor))

    def reload(self, tensors):
        self.reload_layers(list(self.children()), tensors)

    def reload_layers(self, layers, tensors):
        self.loads, tensors = self.loads + 1, dict(tensors)
        self.load_weights((name, each) for name, each in tensors.items() if name in self.plain)
        for name, names in self.layers.items():
            if (layer := self._layer(name)) in layers:
                values = torch.cat([self._shard(each, tensors[each]) for each in names])
                peak = max(each.abs().max() for each in ([values] if self.by_shard else map(tensors.get, names)))
                codes, scale = quantise(values, peak.float().view(1) / 448)
                layer.weight.data.copy_(codes.T)
                layer.weight_scale.data.copy_(scale)
                self.after(name, layer)

    def assert_holds(self, weights):
        fresh = Model(self.shapes, self.layers, self.rank, self.group, self.by_shard, self.dtype)
        fresh.after = self.after
        fresh.reload((name, tensor.to("cpu", self.dtype)) for name, tensor in weights.items())
        assert_same(fresh.state_dict(), self.state_dict())

    def _layer(self, name):
        return self.get_submodule(name.replace(".", "_"))

    def _shard(self, name, tensor):
        return tensor.chunk(self.group.size, self.layers[self.places[name]][name])[self.rank]

    def _created(self, name):
        shards = (self._shard(each, torch.empty(self.shapes[each], dtype=self.dtype)) for each in self.layers[name])
        return torch.cat(list(shards))


def target_of(model, replica=None):
    target = ModelTarget(model, next(model.parameters()).device, model)
    target.replica = replica
    return target


def weights_of(dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator).to(device, dtype) for name, shape in SHAPES.items()}


def step(weights):
    for tensor in weights.values():
        tensor.view(-1)[1::50] *= 0.75
    return weights


def fleeting(weights):
    """Each tensor is gone once the next is asked for."""
    for name, tensor in weights.items():
        yield name, (copy := tensor.clone())
        copy.zero_()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("own", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("served", [torch.bfloat16, torch.float16])
def test_deltas_need_no_reload_even_where_a_scale_moves(address, device, stream, own, served):
    model, weights = Model(dtype=served), weights_of(own, device)
    with Pair(address, target_of(model), delta=True) as pair:

        def sync():
            report = pair.sync(fleeting(weights), manifest_of(weights)) if stream else pair.sync(weights)
            model.assert_holds(weights)
            return report

        first, second = sync(), sync()
        assert second.dense_bytes < 0.75 * first.dense_bytes
        loads, tables = model.loads, model.tables
        for peak, new_tables in (None, 0), (-11.3, 1), (None, 1), (0.0, 2):
            step(weights)
            if peak is not None:
                weights["k"][31, 0] = peak
            report = sync()
            assert (report.mode, report.verified, report.fallback, report.repaired) == ("delta", "weights", {}, ())
            assert (model.loads, model.tables) == (loads, tables + new_tables)


@pytest.mark.parametrize("by_shard", [False, True], ids=["one scale for all shards", "one for each"])
def test_tensor_parallel_workers_learn_how_they_scale(address, by_shard):
    group, weights = Lockstep(2), weights_of()
    shards = [Model(rank=rank, group=group, by_shard=by_shard) for rank in range(2)]
    with Pair(address, *(target_of(shard, "one") for shard in shards), delta=True) as pair:
        for number in range(5):
            weights["down"][0, -(number % 2)] = 6.0 + number  # in each shard in turn
            report = pair.sync(step(weights))
            for shard in shards:
                shard.assert_holds(weights)
    assert (report.verified, report.fallback) == ("weights", {})
    assert torch.equal(*(shard.down.weight_scale for shard in shards)) != by_shard


def test_merged_weights_keep_their_recipes_for_the_other_tensors(address):
    adapted = Adapted()
    model = Model({name: tuple(tensor.shape) for name, tensor in adapted.items()}, {"ek": {"embed": 0, "k": 0}})
    with Pair(address, target_of(model), delta=True) as pair:
        for _ in range(4):
            adapted.step()
            report = pair.sync(adapted)
            model.assert_holds(adapted.expected())
        assert pair.sender._publisher._history._frozen
    assert (report.mode, report.verified) == ("delta", "weights") and report.changed > 0


@pytest.mark.parametrize("place", ["weight", "weight_scale"])
def test_a_flipped_bit_in_the_live_layer_is_repaired(address, place):
    model, weights = Model(), weights_of()
    with Pair(address, target_of(model), delta=True) as pair:
        pair.sync(weights), pair.sync(weights)
        getattr(model.down, place).data.as_strided((1,), (1,)).view(torch.uint8)[0] ^= 1
        assert len(pair.sync(weights).repaired) == 1
    model.assert_holds(weights)


def derive(name, layer):
    if name == "down":
        layer.register_buffer("sums", layer.weight.float().sum(0))


def round_otherwise(name, layer):
    if name == "down":
        layer.weight.data.as_strided((layer.weight.numel(),), (1,)).view(torch.uint8)[-1] ^= 1


@pytest.mark.parametrize("after", [derive, round_otherwise])
def test_a_layer_that_codes_do_not_explain_falls_back_alone(address, after):
    model, weights = Model(), weights_of()
    model.after = after
    after("down", model.down)
    with Pair(address, target_of(model), delta=True) as pair:
        for _ in range(3):
            report = pair.sync(step(weights))
            model.assert_holds(weights)
    assert (report.mode, list(report.fallback), report.reloaded) == ("delta", ["down"], ("down",))


def test_a_kernel_that_cannot_be_called_costs_only_the_codes(address):
    model, weights = Model(), weights_of()
    model.quantise = lambda values: values.no_such_kernel()
    with Pair(address, target_of(model), delta=True) as pair:
        assert pair.sync(weights).fallback.keys() == {"q", "k", "down"}
    model.assert_holds(weights)


def test_a_worker_that_takes_anothers_coding_still_proves_it(address):
    first, second, weights = Model(), Model(), weights_of()
    second.after = round_otherwise
    with Pair(address, target_of(first), delta=True) as pair:
        pair.sync(weights), pair.sync(weights)
        pair.add(target_of(second))
        pair.sender.receivers = 2
        with pytest.raises(MismatchError, match="Sync again"):
            pair.sync(weights)
        assert list(pair.sync(step(weights)).fallback) == ["down"]
    first.assert_holds(weights), second.assert_holds(weights)


@pytest.mark.parametrize(
    "piece", [Piece("k", (32, 64), (64, 1), 1), Piece("k", (64, 64), (0, 1), 0), Piece("other", (1,), (1,), 0)]
)
def test_a_receiver_cannot_have_the_sender_read_outside_a_tensor(address, piece):
    target, weights = target_of(Model()), weights_of()
    with Pair(address, target, delta=True) as pair:
        pair.sync(weights)
        coding = target.coding(())
        target.coding = lambda offered: replace(coding, layers=(*coding.layers, CodedLayer("more", (piece,))))
        with pytest.raises(ProtocolError, match="which the manifest lacks"):
            pair.sync(weights)


class Server(servers.Server):
    def _start(self):
        self.model = Model(layers={} if "plain" in self.url else LAYERS)
        self.engine = servers.Engine(Worker(target_of(self.model)))


class Sync(servers.Sync):
    def _server(self, url, timeout, api_key):
        return Server(url, timeout)


@pytest.fixture
def connect(address, monkeypatch):
    monkeypatch.setenv("CROSSCARD_ADDRESS", address)
    made = []
    yield lambda urls, **options: made.append(Sync(urls, delta=True, **options)) or made[-1]
    for sync in made:
        sync.close()
        for server in sync.servers:
            server.kill()


@pytest.mark.parametrize("room", ["1024", "0"], ids=["staged", "with no room to stage"])
@pytest.mark.parametrize("syncs", [1, 3])
@pytest.mark.parametrize("urls", ["one", "one, two", "one, plain"])
def test_a_restarted_server_is_caught_up(connect, urls, syncs, room, monkeypatch):
    monkeypatch.setenv("CROSSCARD_STAGE_MB", room)
    sync, weights = connect(urls), weights_of()
    for _ in range(syncs):
        sync.send(step(weights))
    sync.servers[0].restart()
    assert request(sync.servers[0]) == (200, f'"{syncs}"')
    sync.servers[0].model.assert_holds(weights)
    for number in range(2):
        weights["down"][0, 0] = 9 + number
        report = sync.send(fleeting(step(weights)), manifest_of(weights))
    assert (report.mode, report.verified) == ("delta", "weights")
    for server in sync.servers:
        server.model.assert_holds(weights)


def test_the_others_go_on_without_the_only_server_that_makes_the_tables(connect):
    sync, weights = connect("one, plain", min_servers=1), weights_of()
    quantising, plain = sync.servers
    for _ in range(3):
        sync.send(step(weights))
    quantising.kill()
    weights["down"][0, 0] = 9
    assert list(sync.send(weights).left_out) == [quantising.url]
    plain.model.assert_holds(weights)
    quantising.restart()
    assert request(quantising)[0] == 503  # the codes of that version were never made
    sync.send(step(weights))
    quantising.model.assert_holds(weights)


@pytest.mark.parametrize("bad", [torch.nan, -torch.inf, 3.4e38])
def test_a_value_that_is_not_finite_is_refused_by_name_before_any_write(connect, device, bad):
    sync, weights = connect("one"), weights_of(device=device)
    sync.send(weights), sync.send(weights)
    spoilt = weights | {"k": weights["k"].index_fill(0, torch.tensor(3, device=device), bad)}
    with pytest.raises(UsageError, match="'k' holds a NaN") as refusal:
        sync.send(spoilt)
    assert not refusal.value.weights_touched
    sync.servers[0].model.assert_holds(weights)


def test_a_stream_that_lacks_a_coded_tensor_is_refused_by_its_name(connect):
    sync, weights = connect("one"), weights_of()
    sync.send(weights), sync.send(weights)
    with pytest.raises(MismatchError, match="lack 'k'"):
        sync.send((item for item in weights.items() if item[0] != "k"), manifest_of(weights))
