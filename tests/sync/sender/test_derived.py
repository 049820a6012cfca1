"""Derived weights are compared with their last recipes. `codec/interpreted.py` runs some of these on the kernels."""

import copy

import numpy as np
import pytest
import torch

from crosscard import Sender, UsageError
from crosscard.sync.codec.recipe import Recipe, Term
from crosscard.sync.codec.sums import TensorSums
from crosscard.sync.device import Device
from crosscard.sync.format.image import BLOCK
from crosscard.sync.sender import snapshot
from crosscard.sync.sender.derived import Recipes
from tests.sync.adapted import Adapted, words_that_differ
from tests.sync.pairs import Pair, assert_same
from tests.sync.shards import Loader


def sync(pair, weights, held):
    report = pair.sync(weights)
    assert_same(weights.expected(), held)
    return report


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_deltas_are_exact_and_only_the_trained_tensor_has_a_snapshot(address, device, dtype):
    weights = Adapted(device)
    held = weights.zeros(dtype)
    with Pair(address, held, delta=True) as pair:
        assert sync(pair, weights, held).mode == "dense"
        for weights.scale in 1.7, 1.7, 2.0:
            before = copy.deepcopy(held)
            report = sync(pair, weights.step(), held)
            assert (report.mode, report.repaired, report.dense_reason) == ("delta", (), None)
            assert round(report.changed * report.dense_bytes / 2) == words_that_differ(before, held) > 0
        assert len(pair.sender._publisher._history.snapshot.data) == BLOCK


def test_recipes_that_stay_the_same_follow_a_factor_that_is_laid_out_anew_and_a_base_that_is_written(address, device):
    weights = Adapted(device)
    held, recipes, (left, _) = weights.zeros(), weights.recipes(), weights.factors["q"]

    def transpose():
        left.data = left.T.contiguous().T

    with Pair(address, held, delta=True) as pair:
        for change in None, None, None, transpose, None, None, lambda: weights.base["k"].add_(1), None:
            if change:
                change()
            weights.step()
            assert pair.sync(recipes).repaired == ()
            assert_same(weights.expected(), held)


def test_frozen_tensors_are_still_verified(address, device):
    weights = Adapted(device)
    held = weights.zeros()
    with Pair(address, held, delta=True) as pair:
        sync(pair, weights, held)
        held["embed"][3, 3] += 1
        held["k"][1, 1] += 1
        assert sync(pair, weights.step(), held).repaired == ("embed", "k")
        assert sync(pair, weights.step(), held).repaired == ()


@pytest.mark.parametrize("name", ["embed", "q"])
def test_a_frozen_tensor_that_is_changed_or_replaced_goes_whole_once(address, device, name):
    weights = Adapted(device)
    held = weights.zeros()
    changes = [
        lambda: weights.base[name].add_(1),
        lambda: weights.base[name].data[1, 5].add_(1),  # which no version counter shows
        lambda: weights.base.update({name: weights.base[name] + 1}),
        lambda: setattr(weights.base[name], "data", weights.base[name] + 1),
    ]
    with Pair(address, held, delta=True) as pair:
        sync(pair, weights, held)
        for change in changes:
            change()
            report = sync(pair, weights.step(), held)
            assert (report.mode, report.repaired) == ("delta", ())
            assert report.dense_reason.startswith(f"{name!r} (0 MiB) went whole, as their frozen base")
            assert sync(pair, weights.step(), held).dense_reason is None


def test_the_checksum_catches_a_recomputation_that_is_not_what_was_sent(address, device, monkeypatch):
    monkeypatch.setattr(TensorSums, "start", lambda _, tensors: lambda: np.zeros(len(tensors)))  # the first guard
    weights = Adapted(device)
    held = weights.zeros()
    with Pair(address, held, delta=True) as pair:
        sync(pair, weights, held)
        weights.base["q"].data[1, 5] += 1  # in a column that the step leaves alone, so both values are new alike
        assert sync(pair, weights.step(), held).repaired == ("q",)
        assert sync(pair, weights.step(), held).repaired == ()


def test_without_the_checksum_nothing_is_taken_on_trust(address):
    weights = Adapted()
    held = weights.zeros()
    with Pair(address, held, delta=True, checksum=False) as pair:
        sync(pair, weights, held)
        weights.base["q"].data[1, 5] += 1
        weights.base["embed"].data[1, 5] += 1
        assert sync(pair, weights.step(), held).mode == "delta"


def test_a_background_repair_uses_the_kept_adapter(address, device):
    weights = Adapted(device)
    held = weights.zeros()
    with Pair(address, held, delta=True) as pair:
        sync(pair, weights, held)
        for name in "q", "trained":
            held[name][1, 1] += 1
        handle, expected = pair.sender.send_async(weights.step()), weights.expected()
        weights.step(every=1)
        pair.receivers[0].receive()
        assert handle.result(20).repaired == ("q", "trained")
        assert_same(expected, held)
        assert sync(pair, weights, held).repaired == ()


def test_large_steps_new_ranks_and_other_forms_stay_exact(address, device):
    weights = Adapted(device)
    held = weights.zeros()
    with Pair(address, held, delta=True) as pair:
        sync(pair, weights, held)
        for every in 1, 1, 16, 16:
            assert sync(pair, weights.step(every), held).repaired == ()
        weights.factors = Adapted(device, ranks={"q": 8, "embed": 2}).factors
        assert sync(pair, weights, held).repaired == ()
        for form in dict, dict, lambda same: same, lambda same: same:
            assert pair.sync(form(weights.step())).repaired == ()
            assert_same(weights.expected(), held)


def test_with_no_room_for_a_snapshot_the_adapted_tensors_still_go_as_deltas(address, monkeypatch):
    monkeypatch.setattr(snapshot, "available_host_memory", lambda: 0)
    weights = Adapted()
    held = weights.zeros()
    with Pair(address, held) as pair:
        sync(pair, weights, held)
        report = sync(pair, weights.step(), held)
    assert report.mode == "delta"
    assert report.dense_reason.startswith("'trained' (0 MiB) went whole, as a snapshot needs")


def test_an_offloaded_adapter_is_refused_before_it_is_read(address):
    weights = Adapted()
    weights.factors["k"][1].untyped_storage().resize_(0)
    with Sender(address) as sender, pytest.raises(UsageError, match=r"'k \(its adapter\)' has been freed"):
        sender.send(weights)


def test_a_loader_gets_every_tensor_whole(address):
    weights = Adapted()
    with Pair(address, loader := Loader("cpu")) as pair:
        for _ in range(2):
            assert pair.sync(weights.step()).mode == "dense"
            assert loader.held.keys() == weights.base.keys()
            assert_same(weights.expected(), loader.held)


def test_a_renamed_view_keeps_the_recipes(address):
    weights = Adapted()
    view = weights.renamed(lambda name: None if name in ("k", "trained") else name.upper())
    held = {name: torch.zeros_like(tensor) for name, tensor in view.items()}
    with Pair(address, held, delta=True) as pair:
        for mode in "dense", "delta":
            weights.step()
            assert pair.sync(view).mode == mode
            assert_same({name.upper(): tensor for name, tensor in weights.expected().items()}, held)
        assert pair.sender._publisher._history.snapshot.data is None
    assert list(view) == ["EMBED", "Q", "Q_BIAS", "DOWN"]
    with pytest.raises(UsageError, match="'embed' and 'q' would both be sent as 'w'"):
        len(weights.renamed(lambda name: "w"))


def test_one_recipe_travels_once_and_two_from_one_base_twice(address):
    base = torch.ones(64, 64)
    plain, adapted = Recipe(base, frozen=True), Recipe(base, (Term(base[:, :2], base[:2], 1.0),), frozen=True)
    held = {name: torch.zeros(64, 64) for name in "abc"}
    with Pair(address, held) as pair:
        assert pair.sync(Recipes({"a": plain, "b": adapted, "c": plain})).dense_bytes == 2 * base.nbytes
    assert_same({"a": base, "b": base + 2, "c": base}, held)


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [2.0, 1.7])
def test_a_real_layers_deltas_have_torchs_bits_and_take_little_memory(address, card, scale):
    """With real factors, whose products round. Whether or not the kernel agrees on this card, the bits must."""
    shapes = {"q": (1536, 1536), "k": (256, 1536), "up": (8960, 1536), "down": (1536, 8960)}
    shapes = {f"{name}{layer}": shape for layer in range(4) for name, shape in shapes.items()}
    weights = Adapted(card, {"embed": (40_000, 1536)} | shapes, dict.fromkeys(shapes, 16), scale)
    held, module = weights.zeros(), Device(card)._module
    with Pair(address, held, delta=True) as pair:
        pair.sync(weights)
        for size in 1e-5, 1e-5, 1e-2, 1e-3, 1e-4, 1e-5:  # from 1% changed to nearly all, and back
            for factor in (each for both in weights.factors.values() for each in both):
                factor.add_(torch.randn_like(factor), alpha=size)
            module.reset_peak_memory_stats()
            before, report = module.memory_allocated(), pair.sync(weights)
            assert module.max_memory_allocated() - before < 4.5 * held["up0"].nbytes
            assert (report.mode, report.repaired) == ("delta", ())
            assert_same(weights.expected(), held)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_product_kernel_works_on_this_card(card, dtype):
    """A failure would only make syncs slower, so nothing else shows it. Rank 1 leaves a library no choice of order."""
    from crosscard.sync.codec.triton import recomputer

    kind = recomputer._Kind(Device(card).where, torch.Size((1000, 1544)), 1, torch.bfloat16, dtype, ("", ""))
    assert recomputer.kernel_agrees(kind)
