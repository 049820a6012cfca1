"""Models of which only some layers need the server's own reload."""

import threading
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from crosscard import CrosscardError, Route, Target
from crosscard.model.holdings import holdings
from crosscard.model.target import ModelTarget
from crosscard.sync.receiver.target import Group, Split
from tests.serving import toy
from tests.sync.adapted import Adapted
from tests.sync.pairs import Pair, assert_same

SHAPES = {"embed": (512, 64), "q": (64, 64), "k": (64, 64), "out": (64, 64), "block.up": (128, 64)}


def linear(rows):
    return nn.Linear(64, rows, bias=False, dtype=torch.bfloat16).requires_grad_(False)


class Model(nn.Module):
    """Also its own loader. `steps` maps a module's name to what is done with it and the model after it is loaded."""

    obstacle = None
    holds_last_shard = True

    def __init__(self, steps):
        super().__init__()
        self.embed, self.qk, self.out, self.block = linear(512), linear(128), linear(64), nn.Module()
        self.block.up = linear(128)
        self._steps, self.loaded = steps, []

    def load_weights(self, weights):
        for name, tensor in weights:
            place = self.qk.weight.split(64)["qk".index(name)] if name in "qk" else self.get_submodule(name).weight
            place.copy_(tensor)

    def as_created(self):
        return nullcontext()

    def reload(self, tensors):
        self.reload_layers(list(self.modules()), tensors)

    def reload_layers(self, layers, tensors):
        self.load_weights(tensors)
        for name, step in self._steps.items():
            if (layer := self.get_submodule(name)) in layers:
                self.loaded.append(name)
                step(layer, self)


def double(layer, _):
    layer.weight.mul_(2)


class Job:
    def __init__(self, address, steps, device="cpu", kind=Model, **options):
        generator = torch.Generator().manual_seed(0)
        self.weights = {
            name: torch.randn(shape, generator=generator).to(device, torch.bfloat16) for name, shape in SHAPES.items()
        }
        self.model, self.reference = kind(steps).to(device), Model(steps).to(device)
        self.target = ModelTarget(self.model, self.weights["q"].device, self.model)
        self.pair = Pair(address, self.target, delta=True, **options)

    def sync(self, *changed):
        """Change 1% of these tensors, and check the server against a whole load of its own."""
        for name in changed:
            self.weights[name].view(-1)[::100] += 1
        self.model.loaded.clear()
        report = self.pair.sync(self.weights)
        self.reference.reload(self.weights.items())
        held, expected = ({each.path: each.tensor for each in holdings(one)} for one in (self.model, self.reference))
        assert held.keys() == expected.keys()
        assert [path for path in held if not torch.equal(held[path], expected[path])] == []
        return report


@pytest.fixture
def start(tmp_path):
    jobs = []

    def start(steps, **options):
        jobs.append(Job(tmp_path / str(len(jobs)), steps, **options))
        jobs[-1].sync()
        return jobs[-1]

    yield start
    for job in jobs:
        job.pair.stack.close()


@pytest.fixture(params=["cpu", pytest.param("card", marks=pytest.mark.gpu)])
def device(request):
    return "cpu" if request.param == "cpu" else f"{torch.accelerator.current_accelerator().type}:0"


@pytest.mark.parametrize("layer", ["out", "embed"])
def test_one_transformed_tensor_travels_as_a_delta_and_is_reloaded_alone(layer, start, device):
    plain, job = start({}, device=device), start({layer: double}, device=device)
    normal, report = plain.sync(*SHAPES), job.sync(*SHAPES)
    assert (normal.fallback, normal.reloaded, normal.verified) == ({}, (), "weights")
    assert (report.mode, report.verified) == ("delta", "transfer")
    assert report.wire_bytes < 1.1 * normal.wire_bytes < report.dense_bytes / 20
    assert report.fallback == {layer: f"the server transforms {layer!r} after loading it"}
    assert (report.reloaded, job.model.loaded) == ((layer,), [layer])


@pytest.mark.parametrize("checksum", [True, False])
@pytest.mark.parametrize("room", ["1024", "0"], ids=["with a mirror", "with no room for one"])
def test_only_layers_that_changed_are_reloaded(room, checksum, start, device, monkeypatch):
    monkeypatch.setenv("CROSSCARD_STAGE_MB", room)
    job = start({"qk": double, "out": double}, device=device, checksum=checksum)
    for changed, reloaded, layers in [
        (["embed"], (), []),
        (["k", "embed"], ("q", "k"), ["qk"]),
        (["out"], ("out",), ["out"]),
        ([], (), []),
        (SHAPES, ("q", "k", "out"), ["qk", "out"]),
    ]:
        report = job.sync(*changed)
        assert report.fallback.keys() == {"q", "k", "out"}
        assert (report.reloaded, job.model.loaded) == (reloaded, layers)


def test_with_no_room_for_a_mirror_only_the_transformed_tensor_travels_whole(start, device, monkeypatch):
    monkeypatch.setenv("CROSSCARD_STAGE_MB", "0")
    normal, job = start({}, device=device).sync(*SHAPES), start({"out": double}, device=device)
    job.sync()  # the snapshot is taken again, without that tensor
    report = job.sync(*SHAPES)
    assert (report.mode, report.reloaded, report.repaired) == ("delta", ("out",), ())
    assert 0.9 < (report.wire_bytes - normal.wire_bytes) / job.weights["out"].nbytes < 1.1
    assert "'out' (0 MiB) went whole, as a receiver's loader transforms them" in report.dense_reason


class Grouped(Target):
    """Has a route for one tensor, and loads the others."""

    def __init__(self, held):
        self.held, self.device = held, held["q"].device
        groups = [Group(names, "a reason") for names in [("embed",), ("q", "q_bias"), ("k",), ("trained",)]]
        self._split = Split([Route.whole("down", held["down"])], groups)

    def accept(self, manifest):
        return {spec.name: spec.dtype for spec in manifest}

    def open(self):
        return None

    def split(self):
        return self._split

    def load_groups(self, tensors):
        self.held.update(tensors)


def test_frozen_layers_are_neither_sent_nor_reloaded_but_an_adapted_one_brings_its_bias(tmp_path, device, monkeypatch):
    monkeypatch.setenv("CROSSCARD_STAGE_MB", "0")
    shapes = {"q": (64, 64), "q_bias": (64,), "down": (64, 64), "embed": (4096, 64), "k": (8, 8), "trained": (8, 8)}
    weights = Adapted(device, shapes, {"q": 4, "down": 4})
    target = Grouped(weights.zeros())
    with Pair(tmp_path / "sync", target, delta=True) as pair:
        assert set(pair.sync(weights).reloaded) == shapes.keys() - {"down"}
        for _ in range(2):
            report = pair.sync(weights.step())
            assert (report.mode, report.reloaded, report.repaired) == ("delta", ("q", "q_bias", "trained"), ())
            assert report.wire_bytes < report.dense_bytes / 10
            assert_same(weights.expected(), target.held)


def test_what_a_parent_derives_from_its_child_is_renewed_with_it(start):
    job = start({"block": lambda block, _: setattr(block, "absorbed", block.up.weight.T * 3)})
    report = job.sync("block.up")
    assert report.mode == "delta"
    assert report.fallback == {"block.up": "the server derives 'block.absorbed' from the weights"}
    assert job.sync("out").reloaded == ()


def mix_in(other):
    return lambda layer, model: setattr(layer, "mixed", layer.weight[:64] + model.get_submodule(other).weight[:64])


ENTANGLED = {
    "with a routed tensor": {"out": mix_in("embed")},
    "with an earlier group": {"qk": double, "out": mix_in("qk")},
    "with a later group": {"out": double, "qk": mix_in("out")},
}


@pytest.mark.parametrize("case", ENTANGLED)
def test_a_layer_that_cannot_be_reloaded_alone_sends_the_whole_model_through_the_reload(case, start):
    job = start(ENTANGLED[case])
    for name in SHAPES:
        assert job.sync(name).mode == "dense"
    assert ".mixed' unlike a whole load" in job.target.fallback


def test_a_loader_that_insists_on_every_tensor_gets_them(start):
    class Strict(Model):
        def load_weights(self, weights):
            weights = list(weights)
            assert len(weights) == len(SHAPES), "some are missing"
            super().load_weights(weights)

    job = start({"out": double}, kind=Strict)
    assert job.sync("out").mode == "dense"
    assert "cannot load a part of its model (AssertionError: some are missing" in job.target.fallback


def test_a_delta_follows_replaced_parameters_of_both_kinds(start):
    job = start({"out": double})
    for layer in (job.model.embed, job.model.out):
        layer.weight.data = layer.weight.data.clone()
    assert (job.sync("embed").repaired, job.sync("out").repaired) == ((), ())


def test_a_loader_may_replace_the_parameters_that_it_reloads(start):
    job = start({"out": lambda layer, _: setattr(layer, "weight", nn.Parameter(layer.weight * 2, False))})
    assert [job.sync("out").mode for _ in range(2)] == ["delta", "delta"]


def test_routed_tensors_are_still_repaired(start):
    job = start({"out": double})
    job.model.embed.weight[3] = 0
    assert job.sync("q").repaired == ("embed",)


def test_a_staged_version_that_fails_in_a_reload_leaves_the_server_torn_until_the_next(serve, monkeypatch):
    failures = []

    def reload_layers(server, layers, tensors):
        server.model.load_weights(tensors)
        if failures:
            raise failures.pop()
        server.model.norm.held = server.model.norm.weight.data + 1

    class Norm(toy.Norm):
        held = None

        def scale(self):
            return self.held - 1

    monkeypatch.setattr(toy.Server, "reload_layers", reload_layers, raising=False)
    monkeypatch.setattr(toy.Server, "reload", lambda server, tensors: reload_layers(server, None, tensors))
    server, sync = serve(toy.Toy(norm=Norm), check=None)
    model = toy.Toy()
    sync.send(model)
    toy.step(model)
    report = sync.send(model)
    assert (report.mode, report.staged, report.reloaded) == ("delta", True, ("norm.weight",))
    assert server.runs(model)

    toy.step(model)
    failures.append(RuntimeError("out of memory"))
    with pytest.raises(CrosscardError, match="out of memory") as failure:
        sync.send(model)
    assert failure.value.weights_touched
    assert server.target.torn
    assert sync.send(model).reloaded == ("norm.weight",)
    assert server.runs(model)
    assert not server.target.torn


class Worker(Model):
    """One of two that quantise together, as under tensor parallelism."""

    def __init__(self, values, barrier):
        super().__init__(dict.fromkeys(["qk", "out"], self._scale))
        self._values, self._barrier = values, barrier

    def _exchange(self, value):
        self._values[id(self)] = value
        self._barrier.wait(5)
        values = list(self._values.values())
        self._barrier.wait(5)
        return values

    def _scale(self, layer, _):
        assert len(set(self._exchange(layer.weight.shape))) == 1
        layer.weight.mul_(2)

    def least(self, value):
        return min(self._exchange(value))


def test_workers_that_load_in_lockstep_decide_alike_whatever_their_memory(tmp_path, monkeypatch):
    rooms = [1 << 30, 0]
    monkeypatch.setattr("crosscard.sync.receiver.groups.spare_memory", lambda _: rooms.pop())
    shared = {}, threading.Barrier(2)
    workers = [Worker(*shared) for _ in range(2)]
    weights = {name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in SHAPES.items()}
    with Pair(
        tmp_path / "sync", *(ModelTarget(each, torch.device("cpu"), each) for each in workers), delta=True
    ) as pair:
        pair.sync(weights)
        weights["out"] += 1
        assert pair.sync(weights).reloaded == ("out",)
        assert [bool(peer.holding.whole) for peer in pair.sender._peers.linked] == [True, True]
    assert [each.out.weight.unique().item() for each in workers] == [4, 4]


def reorder(*shape, order):
    def step(layer, _):
        layer.weight.copy_(layer.weight.reshape(shape).permute(order).clone().reshape(layer.weight.shape))

    return step


LAYOUTS = {
    "transposed": reorder(128, 64, order=(1, 0)),
    "in tiles": reorder(4, 32, 64, order=(0, 2, 1)),
    "in pairs within tiles": reorder(8, 16, 32, 2, order=(0, 2, 1, 3)),
    "interleaved": reorder(2, 64, 64, order=(1, 0, 2)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_that_is_only_permuted_is_learned(layout, start, device):
    job = start({"qk": LAYOUTS[layout]}, device=device)
    report = job.sync(*SHAPES)
    assert (report.mode, report.verified, report.fallback, job.model.loaded) == ("delta", "weights", {}, [])


def test_an_order_that_strides_cannot_give_falls_back(start):
    job = start({"qk": lambda layer, _: layer.weight.copy_(layer.weight.roll(1, 1))})
    assert job.sync("q").reloaded == ("q", "k")
