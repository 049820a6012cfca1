"""Tracing and proving loaders that do what vLLM's do, and what they might."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from crosscard import MismatchError, Receiver, Sender
from crosscard.model.target import ModelTarget
from crosscard.sync.weights import manifest_of

WEIGHTS = {"w": torch.arange(16.0).view(4, 4) / 7}


class Model(torch.nn.Module):
    """Also its own `Loader`."""

    obstacle = None
    holds_last_shard = True

    def __init__(self, load, shape=(4, 4), process=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16), requires_grad=False)
        self._load, self._process = load, process

    def load_weights(self, weights):
        for _, tensor in weights:
            self._load(self, tensor)

    def as_created(self):
        return nullcontext()

    def reload(self, tensors):
        self.load_weights(tensors)
        if self._process:
            self._process(self)


class ByLayer(Model):
    def reload_layers(self, layers, tensors):
        assert layers == [self]
        self.reload(tensors)


def copy(model, tensor):
    model.weight.data.copy_(tensor)


def pad(model, tensor):
    model.weight[:4].copy_(tensor)
    model.weight[4:].fill_(0)


def swap_halves(model, tensor):
    model.weight[:, :2].copy_(tensor[:, 2:])
    model.weight[:, 2:].copy_(tensor[:, :2])


def fold(model, tensor):
    model.weight.copy_(tensor)
    model.weight.add_(1)


def stash(model, tensor):
    model.pending = tensor
    copy(model, tensor)


def derive(model):
    model.scaled = model.weight * 2


def alias(model):
    model.transposed = model.weight.t()


CASES = {
    "copied": ({"load": copy}, None),
    "transposed": ({"load": lambda model, tensor: copy(model, tensor.t())}, None),
    "rearranged": ({"load": swap_halves}, None),
    "moved": ({"load": lambda model, tensor: copy(model, tensor.to("cpu"))}, None),
    "padded": ({"load": pad, "shape": (6, 4)}, None),
    "padded in silence": ({"load": lambda model, tensor: model.weight[:4].copy_(tensor), "shape": (6, 4)}, None),
    "viewed afterwards": ({"load": copy, "process": alias}, None),
    "scaled": ({"load": lambda model, tensor: copy(model, tensor * torch.tensor(2.0))}, "transforms 'w'"),
    "reinterpreted": ({"load": lambda model, tensor: copy(model, tensor.view(torch.int32))}, "transforms 'w'"),
    "scaled in place": ({"load": lambda model, tensor: copy(model, tensor.mul_(2))}, "transforms 'w'"),
    "read": ({"load": lambda model, tensor: model.weight.fill_(tensor[1, 1].item())}, "transforms 'w'"),
    "folded": ({"load": fold}, "transforms 'weight'"),
    "repeated": ({"load": copy, "shape": (2, 4, 4)}, "repeats values of 'w'"),
    "derived from": ({"load": copy, "process": derive}, "derives '.scaled'"),
    "turned afterwards": ({"load": copy, "process": lambda m: m.weight.copy_(m.weight.t().clone())}, None),
    "doubled afterwards": ({"load": copy, "process": lambda model: model.weight.mul_(2)}, "after loading"),
}


@pytest.mark.parametrize("where", ["cpu", pytest.param("card", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", [Model, ByLayer])
def test_routes_or_the_fallback_give_what_the_loader_gives(kind, case, where, tmp_path):
    options, reason = CASES[case]
    device = torch.device("cpu" if where == "cpu" else f"{torch.accelerator.current_accelerator().type}:0")
    model, reference = kind(**options).to(device), Model(**options).to(device)
    target = ModelTarget(model, device, model)
    weights = {"w": WEIGHTS["w"].to(device, copy=True)}
    target.accept(manifest_of(weights))
    assert not model.weight.any()

    address = tmp_path / "sync"
    with Sender(address, delta=True) as sender, Receiver(address, target) as receiver, ThreadPoolExecutor() as pool:
        for _ in range(2):
            weights["w"][1, 2] += 1
            received = pool.submit(receiver.receive)
            report = sender.send(weights)
            received.result()
            reference.reload([("w", weights["w"].clone())])
            assert torch.equal(model.weight, reference.weight)
    if reason is None:
        assert (target.fallback, report.mode, report.verified) == (None, "delta", "weights")
    else:
        assert reason in target.fallback
        by_layer = kind is ByLayer and case != "read"  # nothing shows where a number that was read goes
        assert (report.mode, report.verified) == ("delta" if by_layer else "dense", "transfer")


def test_a_tensor_of_which_the_loader_takes_only_the_start_is_refused():
    model = Model(lambda model, tensor: copy(model, tensor[:, :3]), shape=(4, 3))
    with pytest.raises(MismatchError, match=r"'w' of shape \(4, 4\) is larger"):
        ModelTarget(model, torch.device("cpu"), model).accept(manifest_of(WEIGHTS))


def test_what_a_loader_keeps_does_not_outlive_the_trace():
    model = Model(stash)
    ModelTarget(model, torch.device("cpu"), model).accept(manifest_of(WEIGHTS))
    assert not hasattr(model, "pending")


def test_a_region_that_holds_weights_is_not_taken_for_padding():
    model = Model(lambda model, tensor: model.weight[:4].copy_(tensor), shape=(6, 4))
    model.weight.fill_(1)
    with pytest.raises(MismatchError, match="part of 'weight'"):
        ModelTarget(model, torch.device("cpu"), model).accept(manifest_of(WEIGHTS))
