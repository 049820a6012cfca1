"""The two ends of an adapter sync, with the real PEFT and vLLM's real LoRA layers, and no server."""

from types import SimpleNamespace

import pytest
import torch

from crosscard import MismatchError
from crosscard.integrations.peft.adapter import Adapter, NotAnAdapter
from crosscard.integrations.vllm.adapter.layout import places_in
from crosscard.policy.adapter import A, B
from crosscard.sync.sender.source import Source
from crosscard.trainer.names import Names
from tests.lora.adapters import TOKENS, adapted, step
from tests.vllm import models

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return models.save_tiny("qwen", tmp_path_factory.mktemp("model"))


def adapter_of(model, **names):
    return Adapter(model, Names(**names).name_of)


def test_b_times_a_is_what_peft_would_merge(path):
    model = adapted(path, use_rslora=True, rank_pattern={"k_proj": 1}, alpha_pattern={"up_proj": 5})
    adapter = adapter_of(model)
    for _ in range(2):
        step(model)
        assert adapter.is_current()
        sent = adapter.tensors(torch.float32)
        assert len(sent) == 2 * 2 * 7
        for name in (name.removesuffix(A) for name in sent if name.endswith(A)):
            expected = model.get_base_model().get_submodule(name).get_delta_weight("default")
            torch.testing.assert_close(sent[name + B] @ sent[name + A], expected)


def test_the_copy_follows_a_new_scale_and_dtype_and_is_otherwise_surveyed_once(path):
    model = adapted(path, rank_pattern={"k_proj": 1})
    adapter, name = adapter_of(model), "model.layers.1.mlp.up_proj"
    layer, surveys = model.get_base_model().get_submodule(name), []
    for scale, dtype in [(3.0, torch.float32), (3.0, torch.float32), (0.3, torch.float32), (0.3, torch.float16)]:
        step(model)
        layer.scaling["default"] = scale
        source = Source(adapter.tensors(dtype))
        source.inspect(None, look_ahead=False)
        surveys.append(source.survey)
        assert torch.equal(source.held[name + B], (layer.lora_B["default"].weight * scale).to(dtype))
        assert {(spec.dtype, spec.tied_to) for spec in source.survey.manifest} == {(dtype, None)}
    assert surveys[0] is surveys[1] is not surveys[2]
    with model.disable_adapter():
        assert not adapter.tensors(torch.float16)[name + B].any()


def test_names_are_the_checkpoints_and_a_value_head_may_stay_behind(path):
    outer = torch.nn.ModuleDict({"inner": adapted(path, target_modules=["q_proj"]), "v_head": torch.nn.Linear(2, 1)})
    with pytest.raises(NotAnAdapter, match=r"'v_head\.weight' is trained"):
        adapter_of(outer)
    sent = adapter_of(outer, exclude=["v_head.*", "*.1.*"], rename=lambda name: name.removeprefix("inner."))
    assert list(sent.tensors(torch.bfloat16)) == [f"model.layers.0.self_attn.q_proj{half}" for half in (A, B)]


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"use_dora": True}, "Dora"),
        ({"lora_bias": True, "target_modules": ["q_proj"]}, "lora_bias"),
        ({"bias": "all"}, r"q_proj\.bias' is trained"),
        ({"modules_to_save": ["lm_head"]}, "'lm_head' is in modules_to_save"),
        ({"trainable_token_indices": [5]}, "TrainableTokens"),
        ({"init_lora_weights": "pissa"}, "has changed the base"),
        ({"target_modules": [], "target_parameters": ["q_proj.weight"]}, "ParamWrapper"),
    ],
)
def test_what_is_more_than_an_adapter_is_named(path, settings, why):
    with pytest.raises(NotAnAdapter, match=why):
        adapter_of(adapted(path, **settings))


@pytest.mark.parametrize("start", ["nora", "mica", "Gaussian", "velora"])
def test_what_leaves_the_base_alone_goes_alone(path, start):
    settings = {"velora_config": {"num_groups": 4}} if start == "velora" else {"init_lora_weights": start}
    model, bare = adapted(path, **settings), models.load(path)
    adapter = adapter_of(model)
    sent, state = adapter.tensors(torch.float32), bare.state_dict()
    assert all(torch.equal(adapter.base.tensors[name], state[name]) for name in state)
    for name in (name.removesuffix(A) for name in sent if name.endswith(A)):
        state[f"{name}.weight"] += sent[name + B] @ sent[name + A]
    torch.testing.assert_close(models.logprobs(bare, TOKENS), models.logprobs(model, TOKENS), atol=1e-4, rtol=0)


def replace_a_frozen_weight(model):
    norm = model.get_base_model().model.norm
    norm.weight = torch.nn.Parameter(norm.weight.clone(), requires_grad=False)


def replace_a_weight(model):
    linear = model.get_base_model().model.layers[1].mlp.up_proj.lora_B["default"]
    linear.weight = torch.nn.Parameter(linear.weight.clone())


def activate_two(model):
    model.add_adapter("next", model.peft_config["default"])
    model.base_model.set_adapter(["default", "next"])


@pytest.mark.parametrize(
    "change",
    [
        replace_a_weight,
        replace_a_frozen_weight,
        activate_two,
        lambda model: model.requires_grad_(),
        lambda model: model.merge_and_unload(),
    ],
)
def test_a_change_of_the_model_is_noticed(path, change):
    adapter = adapter_of(model := adapted(path))
    change(model)
    assert not adapter.is_current()


def fused_qkv(kind, rank, rows_of_a=4):
    """One of two workers' layer for a checkpoint, such as Phi-3's, whose q, k and v are one tensor."""
    layer = object.__new__(kind)
    torch.nn.Module.__init__(layer)
    sizes = {"q_proj_total_size": 8, "q_proj_shard_size": 4, "kv_proj_total_size": 4, "kv_proj_shard_size": 2}
    vars(layer).update(sizes, tp_size=2, tp_rank=rank, n_slices=1, base_layer=SimpleNamespace(num_kv_head_replicas=1))
    layer.lora_a_stacked, layer.lora_b_stacked = (torch.zeros(2, 1, rows_of_a, 6),), (torch.zeros(2, 1, 8, 4),)
    return layer


@pytest.mark.parametrize("worker", [0, 1])
@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("fully_sharded", [False, True])
def test_routes_write_what_vllm_would_into_a_shard_of_a_fused_layer(worker, rank, fully_sharded):
    from vllm.lora import layers

    kind = layers.QKVParallelLinearWithShardedLoRA if fully_sharded else layers.QKVParallelLinearWithLoRA
    layer = fused_qkv(kind, worker, 2 if fully_sharded else 4)
    sent = {f"qkv{A}": torch.randn(rank, 6), f"qkv{B}": torch.randn(16, rank)}
    places = places_in(layer, *sent, {name: tensor.shape for name, tensor in sent.items()})
    assert not any(stack.any() for stack in (*layer.lora_a_stacked, *layer.lora_b_stacked))
    layer.set_lora(0, *sent.values())
    for route in (place.route(1) for place in places):
        route.destination.copy_(sent[route.name].as_strided(route.destination.shape, route.strides, route.offset))
    for stack in *layer.lora_a_stacked, *layer.lora_b_stacked:
        assert torch.equal(stack[1], stack[0])


def test_finding_the_routes_leaves_a_layers_record_of_its_slots_alone():
    from vllm.lora.layers import QKVParallelLinearWithLoRA

    class Ranked(QKVParallelLinearWithLoRA):
        def set_lora(self, index, a, b):
            super().set_lora(index, a, b)
            self.ranks[index] = len(a)

    layer = fused_qkv(Ranked, 0)
    layer.ranks = {0: 4}
    places_in(layer, f"qkv{A}", f"qkv{B}", {f"qkv{A}": (2, 6), f"qkv{B}": (16, 2)})
    assert layer.ranks == {0: 4}


def test_a_layer_that_keeps_a_second_copy_is_refused():
    from vllm.lora.layers import QKVParallelLinearWithLoRA

    class Transposing(QKVParallelLinearWithLoRA):
        def set_lora(self, index, a, b):
            super().set_lora(index, a, b)
            self.transposed[index] = self.lora_a_stacked[0][index, 0].T

    layer = fused_qkv(Transposing, 0)
    layer.transposed = torch.zeros(2, 6, 4)
    with pytest.raises(MismatchError, match="also keeps 'transposed'"):
        places_in(layer, f"qkv{A}", f"qkv{B}", {f"qkv{A}": (4, 6), f"qkv{B}": (16, 4)})
    assert not layer.transposed.any()
