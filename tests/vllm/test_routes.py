"""Routes, their proof and the fallback, on vLLM's own models and loaders. No server runs here."""

import os
from unittest import mock

import pytest
import torch

from crosscard import MismatchError
from crosscard.integrations.vllm.target import VLLMTarget
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.weights import manifest_of
from tests.vllm import models, serving

pytestmark = pytest.mark.vllm
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Returns a function that loads a tiny model as a vLLM worker does."""
    with mock.patch.dict(os.environ, serving.ENVIRONMENT):
        from vllm import distributed
        from vllm.config import set_current_vllm_config
        from vllm.engine.arg_utils import EngineArgs
        from vllm.model_executor.model_loader import get_model
        from vllm.model_executor.models import registry

        def build(path, **options):
            config = EngineArgs(
                path, dtype="bfloat16", enforce_eager=True, skip_tokenizer_init=True, max_model_len=64, **options
            ).create_engine_config()
            with set_current_vllm_config(config):
                if not distributed.model_parallel_is_initialized():
                    store = tmp_path_factory.mktemp("group") / "store"
                    distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
                distributed.destroy_model_parallel()  # the groups depend on the model
                distributed.ensure_model_parallel_initialized(1, 1)
                return get_model(vllm_config=config), config

        # vLLM would start a process for each architecture, to keep its imports out of this one.
        with mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()):
            yield build
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return {kind: models.save_tiny(kind, tmp_path_factory.mktemp(kind)) for kind in ("qwen", "tied", "moe")}


@pytest.fixture(params=["loader_for", "InPlaceLoader"])
def target_of(request, build):
    def target_of(path):
        from crosscard.integrations.vllm import loaders

        model, config = build(path)
        target = VLLMTarget(model, CPU, getattr(loaders, request.param)(model, config, CPU))
        target.configure(config)
        return target, model

    return target_of


def specs(weights):
    return [TensorSpec(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in weights.items()]


def write(target, weights):
    dtypes = target.accept(manifest_of(weights))
    assert dtypes.keys() == weights.keys()
    routes = target.open()
    if routes is None and (split := target.split()):
        routes = split.routes
        for group in split.groups:
            target.load_groups({name: weights[name].to(dtypes[name], copy=True) for name in group.names})
    elif routes is None:
        target.load((name, tensor.to(dtypes[name], copy=True)) for name, tensor in weights.items())
    for route in routes or ():
        source = weights[route.name].to(dtypes[route.name]).contiguous()
        route.destination.copy_(source.as_strided(route.destination.shape, route.strides, route.offset))


def trained(path, folder):
    """New weights, and a checkpoint of them."""
    model = models.load(path)
    next(models.training_steps(model, 1e-2))
    model.save_pretrained(folder)
    return model.state_dict(), str(folder)


def checkpoint(path):
    from safetensors.torch import load_file

    return load_file(f"{path}/model.safetensors")


def assert_same(model, other):
    expected = dict(other.named_parameters())
    for name, parameter in model.named_parameters():
        assert torch.equal(*(each.data.flatten().view(torch.uint8) for each in (parameter, expected[name]))), name


@pytest.mark.parametrize("kind", ["qwen", "tied"])
def test_routes_give_what_a_fresh_load_gives(kind, tiny, build, target_of, tmp_path):
    target, model = target_of(tiny[kind])
    weights, saved = trained(tiny[kind], tmp_path)
    assert "lm_head.weight" in weights  # which vLLM skips where it is tied
    write(target, weights)
    assert target.fallback is None
    assert_same(model, build(saved)[0])


@pytest.mark.parametrize("form", ["fused", "one by one"])
def test_experts_give_what_a_fresh_load_gives(form, tiny, build, target_of, tmp_path):
    target, model = target_of(tiny["moe"])
    weights, saved = trained(tiny["moe"], tmp_path)
    write(target, weights if form == "fused" else checkpoint(saved))
    assert_same(model, build(saved)[0])


def test_accepting_a_manifest_changes_nothing(tiny, build, target_of):
    target, model = target_of(tiny["qwen"])
    model.lm_head.weight.data[500:] = 1  # the loader zeroes this padding
    before = {name: (parameter, parameter.data.clone()) for name, parameter in model.named_parameters()}
    assert set(target.accept(specs(checkpoint(tiny["qwen"]))).values()) == {torch.bfloat16}
    for name, parameter in model.named_parameters():
        assert parameter is before[name][0]
        assert torch.equal(parameter.data, before[name][1])


def after_loading(monkeypatch, change):
    """Add a step to the processing of `o_proj`, whose weight is square."""
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    process = UnquantizedLinearMethod.process_weights_after_loading

    def processed(self, layer):
        process(self, layer)
        if layer.prefix.endswith("o_proj"):
            change(layer)

    monkeypatch.setattr(UnquantizedLinearMethod, "process_weights_after_loading", processed)


def test_square_weights_transposed_after_loading_are_routed(tiny, build, target_of, tmp_path, monkeypatch):
    def transpose(layer):
        assert layer.weight.shape[0] == layer.weight.shape[1]
        layer.weight.data = layer.weight.data.t().contiguous()

    after_loading(monkeypatch, transpose)
    target, model = target_of(tiny["qwen"])
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    weights, saved = trained(tiny["qwen"], tmp_path)
    write(target, weights)
    assert target.fallback is None
    assert_same(model, build(saved)[0])
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses


def test_a_packed_copy_in_a_closure_falls_back(tiny, target_of, tmp_path, monkeypatch):
    def pack(layer):
        packed = layer.weight.data.clone()
        layer.cpu_linear = lambda x, weight, bias: x @ packed.t()

    after_loading(monkeypatch, pack)
    target, model = target_of(tiny["qwen"])
    weights, _ = trained(tiny["qwen"], tmp_path)
    write(target, weights)
    assert "o_proj.cpu_linear.packed" in target.fallback
    used = model.model.layers[0].self_attn.o_proj.cpu_linear(torch.eye(64, dtype=torch.bfloat16), None, None)
    assert torch.equal(used.t(), weights["model.layers.0.self_attn.o_proj.weight"].bfloat16())


def test_quantised_weights_arrive_unquantised_and_fall_back(tiny, build, tmp_path, monkeypatch):
    pytest.importorskip("vllm.model_executor.model_loader.reload")
    from crosscard.integrations.vllm.loaders import loader_for

    def quantise(layer):
        scale = layer.weight.data.abs().amax(1) / 127
        layer.weight = torch.nn.Parameter((layer.weight.data / scale[:, None]).to(torch.int8), requires_grad=False)
        layer.weight_scale = torch.nn.Parameter(scale, requires_grad=False)

    after_loading(monkeypatch, quantise)
    model, config = build(tiny["qwen"])
    target = VLLMTarget(model, CPU, loader_for(model, config, CPU))
    weights, saved = trained(tiny["qwen"], tmp_path)
    write(target, weights)
    assert "repacks" in target.fallback
    assert_same(model, build(saved)[0])


def test_a_reload_that_fails_midway_leaves_no_meta_tensors(tiny, build, target_of):
    target, model = target_of(tiny["qwen"])
    weights = checkpoint(tiny["qwen"])

    def broken():
        yield from list(weights.items())[:8]
        raise ConnectionError

    with pytest.raises(ConnectionError):
        target.load(broken())
    assert not any(parameter.is_meta for parameter in model.parameters())
    write(target, weights)
    assert_same(model, build(tiny["qwen"])[0])


def test_routes_follow_a_parameter_that_was_replaced(tiny, build, target_of, tmp_path):
    target, model = target_of(tiny["qwen"])
    write(target, models.load(tiny["qwen"]).state_dict())
    assert target.open() is target.open()
    model.model.norm.weight.data = model.model.norm.weight.data.clone()
    weights, saved = trained(tiny["qwen"], tmp_path)
    write(target, weights)
    assert_same(model, build(saved)[0])


K_PROJ = "model.layers.1.self_attn.k_proj.weight"


def test_manifests_that_do_not_fit_are_refused_by_name(tiny, target_of):
    target, _ = target_of(tiny["qwen"])
    weights = checkpoint(tiny["qwen"])

    def without(name):
        return {other: tensor for other, tensor in weights.items() if other != name}

    for wrong, message in [
        (weights | {"extra.weight": torch.ones(3)}, "'extra.weight'"),
        (weights | {K_PROJ: torch.ones(64, 32)}, rf"'{K_PROJ}' of shape \(64, 32\)"),
        (weights | {K_PROJ: torch.ones(64, 64, dtype=torch.int8)}, f"'{K_PROJ}' is torch.int8"),
        ({f"base_model.model.{name}": tensor for name, tensor in weights.items()}, "PEFT"),
        (without("model.norm.weight"), "feeds the server's 'model.norm.weight'"),
        (without("lm_head.weight"), "feeds the server's 'lm_head.weight'"),
        (without(K_PROJ), "part of 'model.layers.1.self_attn.qkv_proj.weight'"),
    ]:
        with pytest.raises(MismatchError, match=message):
            target.accept(specs(wrong))
    assert not target.torn
