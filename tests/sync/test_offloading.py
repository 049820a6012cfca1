"""The weights' memory stays the user's: to free, to bring back and to replace."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from crosscard import Route, Target, UsageError
from tests.sync.pairs import Pair, assert_same, model, nudge
from tests.sync.shards import Loader


def owned(device="cpu", seed=0):
    weights = {name: tensor.clone() for name, tensor in model(device, seed).items()}
    weights["twin of q"] = weights["q"].flip(0)
    weights["strided"] = weights["down"].clone().t()
    return weights


def offload(weights, size=0):
    """Returns the call that loads them back."""
    saved = {name: tensor.untyped_storage().clone() for name, tensor in weights.items()}
    for tensor in weights.values():
        tensor.untyped_storage().resize_(size)

    def load_back():
        for name, tensor in weights.items():
            tensor.untyped_storage().resize_(saved[name].nbytes()).copy_(saved[name])

    return load_back


class Routed(Target):
    def __init__(self, weights):
        self.device = weights["q"].device
        self.routes = [Route.whole(name, tensor) for name, tensor in weights.items()]

    def accept(self, manifest):
        return {spec.name: spec.dtype for spec in manifest}

    def open(self):
        return self.routes


@pytest.mark.parametrize("form", [dict, lambda weights: iter(weights.items())], ids=["mapping", "stream"])
@pytest.mark.parametrize("target", [dict, Routed])
def test_both_sides_can_offload_between_syncs(address, device, target, form):
    weights, held = owned(device), owned(device, seed=50)
    manifest = [(name, tensor.dtype, tensor.shape) for name, tensor in weights.items()]
    with Pair(address, target(held), delta=True) as pair:
        pair.sync(form(weights), manifest)
        before = [tensor.data_ptr() for tensor in held.values()]
        for load_back in [offload(held), offload(weights, 2)][::-1]:
            load_back()
        for tensor in held.values():  # a resize allocates before it frees, so each is sure to move
            tensor.untyped_storage().resize_(tensor.nbytes + 64)
        assert before != [tensor.data_ptr() for tensor in held.values()]
        nudge({"embed": weights["embed"]}, 0.01)
        report = pair.sync(form(weights), manifest)
    assert (report.mode, report.repaired) == ("delta", ())
    assert_same(weights, held)


def test_a_loader_can_offload_what_it_was_given(address):
    class Offloading(Loader):
        def load(self, tensors):
            self.sizes = [tensor.untyped_storage().resize_(0).nbytes() for _, tensor in list(tensors)]

    with Pair(address, target := Offloading()) as pair:
        pair.sync(model())
    assert target.sizes == [0] * len(model())


@pytest.mark.parametrize("size", [0, 64], ids=["freed", "shrunk"])
@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_offloaded_weights_are_refused_by_name_before_any_write(address, device, side, size):
    weights, held = owned(device), owned(device, seed=50)
    with Pair(address, held) as pair:
        pair.sync(weights)
        nudge({"embed": weights["embed"]}, 0.01)
        gone = weights if side == "sender" else held
        load_back = offload({name: gone[name] for name in ("q", "strided")}, size)
        with pytest.raises(UsageError, match="storage of 'q', 'strided' has been freed") as caught:
            (pair.sender.send if side == "sender" else pair.sync)(weights)
        assert not caught.value.weights_touched
        load_back()
        assert_same(owned(device), held)
        pair.sync(weights)
    assert_same(weights, held)


@pytest.mark.parametrize("side", ["a stream", "a route"])
def test_an_offloaded_tensor_is_named_where_it_is_first_seen(address, side):
    weights, held = owned(), owned(seed=50)
    with Pair(address, held if side == "a stream" else Routed(held)) as pair:
        pair.sync(weights)
        offload({"down": (weights if side == "a stream" else held)["down"]})
        with pytest.raises(UsageError, match="storage of 'down' has been freed"):
            pair.sync(iter(weights.items()) if side == "a stream" else weights)


def test_a_receiver_can_connect_while_its_weights_are_offloaded(address):
    weights, held = owned(), owned(seed=50)
    load_back = offload(held)
    with Pair(address, held) as pair:
        preparing = pair.threads.submit(pair.receivers[0].prepare)
        pair.sender.prepare([(name, tensor.dtype, tensor.shape) for name, tensor in weights.items()], "cpu")
        preparing.result(60)
        load_back()
        pair.sync(weights)
    assert_same(weights, held)


@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_replaced_weights_are_freed_at_once(address, device, side):
    layers = {side: torch.nn.Linear(300, 300, device=device) for side in ("sender", "receiver")}
    with Pair(address, layers["receiver"], delta=True) as pair:
        for _ in range(3):
            pair.sync(layers["sender"])
            assert_same(layers["sender"].state_dict(), layers["receiver"].state_dict())
            weight = layers[side].weight
            old = StorageWeakRef(weight.untyped_storage())
            weight.data = weight.data + 1
            assert old.expired()


@pytest.mark.parametrize("target", [dict, Routed])
def test_a_closed_receiver_keeps_no_weights(address, target):
    held = owned(seed=50)
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in held.values()]
    with Pair(address, target(held)) as pair:
        pair.sync(owned())
    del held
    gc.collect()
    assert pair.receivers and all(storage.expired() for storage in storages)
