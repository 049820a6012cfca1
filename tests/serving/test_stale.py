"""Servers that keep copies of their weights, or whose tensors are replaced between syncs."""

import copy
from collections import UserDict
from functools import cached_property

import pytest
import torch
from torch import nn

from crosscard import MismatchError
from crosscard.model.places import Places
from tests.serving.toy import Norm, Toy, scores, step


class Attribute(Norm):
    def scale(self):
        if not hasattr(self, "_w"):
            self._w = self.weight.double()
        return self._w.float()


class Vacant(Norm):
    def __init__(self):
        super().__init__()
        self._cache = None

    def scale(self):
        if self._cache is None:
            self._cache = self.weight + 1
        return self._cache - 1


class Flagged(Norm):
    def __init__(self):
        super().__init__()
        self.ready = False

    def scale(self):
        if not self.ready:
            self.ready, self.packed = True, (torch.cat([self.weight, self.weight]), 16)
        return self.packed[0][16:]


class Keyed(Norm):
    def __init__(self):
        super().__init__()
        self.by_dtype = {}

    def scale(self):
        return self.by_dtype.setdefault(torch.float32, self.weight.clone())


class Buffered(Norm):
    def __init__(self):
        super().__init__()
        self.register_buffer("held", torch.empty(0), persistent=False)

    def scale(self):
        if not self.held.numel():
            self.held = self.weight.exp()
        return self.held.log()


class Remembered(Norm):
    @cached_property
    def held(self):
        return self.weight.clone()

    def scale(self):
        return self.held


@pytest.mark.parametrize("warm", [False, True], ids=["made after a sync", "made before the first"])
@pytest.mark.parametrize("norm", [Attribute, Vacant, Flagged, Keyed, Buffered, Remembered])
def test_a_copy_that_a_forward_pass_makes_is_renewed(norm, warm, serve):
    server, sync = serve(Toy(norm=norm), check=None)
    model = Toy()
    if warm:
        scores(server.model)
    for mode in ("dense", "delta", "delta"):
        step(model)
        assert sync.send(model).mode == mode
        assert server.runs(model)


def test_a_copy_is_renewed_under_the_fallback_and_other_state_is_kept(serve):
    server, sync = serve(Toy(norm=Vacant), check=None)
    server.obstacle, model = "it is quantised", Toy()
    with torch.inference_mode():
        server.model.norm.kv_cache = cache = torch.zeros(16)
        server.model.mix.workspace = workspace = torch.zeros(1000)
    for _ in range(2):
        step(model)
        sync.send(model)
        assert server.runs(model)
    assert server.model.norm.kv_cache is cache
    assert server.model.mix.workspace is workspace


def test_an_adapter_of_a_weights_size_is_not_taken_for_its_copy(serve):
    class Manager:
        def add_adapter(self, tensor):
            self.held = tensor

    served = Toy()
    served.norm.lora_manager = manager = Manager()
    _, sync = serve(served, check=None)
    model = Toy()
    sync.send(model)
    with torch.inference_mode():
        manager.add_adapter(adapter := torch.zeros_like(served.norm.weight))
    step(model)
    sync.send(model)
    assert manager.held is adapter


def test_under_graphs_a_copy_is_refused_before_any_write(serve):
    server, sync = serve(Toy(norm=Attribute), check=None)
    server.target.has_graphs, model = True, Toy()
    sync.send(model)
    assert server.runs(model)
    with pytest.raises(MismatchError, match=r"'norm\._w'.*without graphs") as refusal:
        sync.send(Toy())
    assert not refusal.value.weights_touched
    assert server.runs(model)


def test_what_a_forward_pass_keeps_of_its_inputs_is_not_taken_for_a_copy(serve):
    served = Toy()
    served.mix.by_grid = UserDict()  # as Qwen's vision towers have
    server, sync = serve(served, check=None)
    server.target.has_graphs, model = True, Toy()
    with torch.inference_mode():
        served.mix.by_grid[16, 16] = torch.zeros(16, 16)
        served.mix.positions, served.mix.angles = torch.arange(256), torch.zeros(256, 2)
    sync.send(model)
    assert server.runs(model)


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("obstacle", [None, "it is quantised"])
def test_a_copy_that_nothing_would_make_again_is_refused(trained, obstacle, serve):
    served, model = Toy(norm=Vacant), Toy()
    step(served, 0.3 * trained)
    step(model, 0.5)
    scores(served)  # before the target has seen the model
    server, sync = serve(served, check=None)
    server.obstacle = obstacle
    for _ in range(2):
        with pytest.raises(MismatchError, match=r"'norm\._cache'"):
            sync.send(model)


@pytest.mark.parametrize("renewed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_copy_from_before_a_weight_was_packed_is_renewed_or_refused(dtype, renewed, serve):
    def pack(layer, keep):
        if keep:
            layer.unpacked = layer.weight.data.to(dtype, copy=True)
        layer.weight.data.copy_(layer.weight.data.view(4, 4, 8, 2).transpose(1, 2).reshape(16, 16))

    def reload(tensors):
        served.load_weights(tensors)
        pack(served.mix, renewed)

    served, model = Toy(), Toy()
    pack(served.mix, True)
    server, sync = serve(served, check=None)
    server.reload = reload
    if renewed:
        sync.send(model)
        assert torch.equal(served.mix.unpacked, model.mix.weight.to(dtype))
    else:
        with pytest.raises(MismatchError, match=r"'mix\.unpacked'"):
            sync.send(model)


def test_a_constant_of_a_weights_size_is_not_taken_for_its_copy(serve):
    served, model = Toy(), Toy()
    served.mix.angles = torch.randn(8, 32)
    server, sync = serve(served, check=None)
    sync.send(model)
    assert server.runs(model)


def test_a_copy_that_the_loader_makes_is_seen_whatever_its_name(serve):
    server, sync = serve(Toy(norm=Vacant), check=None)

    def reload(tensors):
        server.model.load_weights(tensors)
        server.model.norm._cache = server.model.norm.weight.data + 1

    server.reload, model = reload, Toy()
    for _ in range(2):
        step(model)
        sync.send(model)
        assert server.runs(model)
    assert "norm._cache" in server.target.fallback


REPLACEMENTS = {
    "data": lambda model: setattr(model.mix.weight, "data", model.mix.weight.data.clone()),
    "parameter": lambda model: setattr(model.mix, "weight", nn.Parameter(torch.randn(16, 16))),
    "buffer": lambda model: setattr(model, "shift", torch.zeros(16)),
    "module": lambda model: setattr(model, "mix", copy.deepcopy(model.mix)),
}


@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.parametrize("what", REPLACEMENTS)
def test_a_delta_follows_what_was_replaced(what, checksum, serve):
    server, sync = serve(Toy(), checksum=checksum, check=None)
    model = Toy()
    sync.send(model)
    REPLACEMENTS[what](server.model)
    step(model)
    report = sync.send(model)
    assert (report.mode, report.repaired) == ("delta", ())
    assert server.runs(model)


def test_a_sync_looks_at_the_whole_model_once_and_so_does_an_open_with_no_check(serve, monkeypatch):
    server, sync = serve(Toy(), check=None)
    model, looks, moved = Toy(), [], Places.moved
    sync.send(model)
    monkeypatch.setattr(Places, "moved", lambda places: looks.append(places) or moved(places))
    sync.send(model)
    assert len(looks) == 1
    REPLACEMENTS["parameter"](server.model)
    assert server.model.mix.weight.data_ptr() in [route.destination.data_ptr() for route in server.target.open()]


UPHEAVALS = {
    "strides": lambda model: setattr(model.mix.weight, "data", model.mix.weight.data.T.contiguous().T),
    "tie": lambda model: setattr(model.lm_head, "weight", nn.Parameter(model.embed.weight.data.clone())),
}


@pytest.mark.parametrize("what", UPHEAVALS)
def test_a_replacement_that_routes_cannot_follow_is_refused_and_then_sent_dense(what, serve):
    server, sync = serve(Toy(tied=True), checksum=False, check=None)
    model = Toy(tied=True)
    sync.send(model)
    UPHEAVALS[what](server.model)
    with pytest.raises(MismatchError, match="has replaced the server's") as refusal:
        sync.send(model)
    assert not refusal.value.weights_touched
    assert server.runs(model)
    step(model)
    assert sync.send(model).mode == "dense"
    assert server.runs(model)
