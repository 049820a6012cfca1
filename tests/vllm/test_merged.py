"""`MergedWeights` against PEFT's own merge. These need PEFT, but no server."""

import copy
import tempfile

import pytest
import torch

from crosscard import UsageError
from tests.sync.pairs import Pair, assert_same

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore")]

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
TIED = {"tied": True, "ensure_weight_tying": True}
VARIANTS = {
    "all linear layers": {},
    "a scale that rounds": {"lora_alpha": 11},
    "rsLoRA": {"use_rslora": True, "r": 6},
    "an fp32 base": {"dtype": torch.float32, "lora_alpha": 11},
    "a bf16 adapter": {"upcast": False, "lora_alpha": 11},
    "tied embeddings": {"tied": True},
    "fan_in_fan_out": {"family": "gpt2", "fan_in_fan_out": True},
    "lora_bias": {"lora_bias": True, **ATTENTION},
    "trained biases": {"bias": "all"},
    "DoRA": {"use_dora": True, **ATTENTION},
    "an embedding": {"target_modules": ["embed_tokens", "lm_head"], "lora_alpha": 11},
    "modules_to_save": {"modules_to_save": ["lm_head", "norm"], **ATTENTION},
    "tied modules_to_save": {"modules_to_save": ["embed_tokens"], **ATTENTION, **TIED},
    "trainable tokens": {"trainable_token_indices": [1, 5], **ATTENTION},
    "tied trainable tokens": {"trainable_token_indices": [1, 5], "tied": True, **ATTENTION},
    "experts": {"family": "qwen3_moe", "target_parameters": ["gate_up_proj", "down_proj"], **ATTENTION},
}


@pytest.fixture
def address():
    with tempfile.TemporaryDirectory(prefix="cc-") as folder:
        yield f"{folder}/sync"


def base_model(family="qwen2", dtype=torch.bfloat16, tied=False):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 200}
    if family != "gpt2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2}
    if family == "qwen3_moe":
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, tie_word_embeddings=tied, **sizes)).to(dtype)


def adapted(family="qwen2", dtype=torch.bfloat16, tied=False, upcast=True, **options):
    import peft

    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options)
    return step(peft.get_peft_model(base_model(family, dtype, tied), config, autocast_adapter_dtype=upcast), 0.05)


@torch.no_grad()
def step(model, size=2e-5):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=size)
    return model


def merged(model):
    from crosscard.integrations.peft.merged import MergedWeights

    return MergedWeights(model)


def by_peft(model):
    return copy.deepcopy(model).merge_and_unload().state_dict()


def assert_equal(weights, expected):
    assert list(weights) == list(expected)
    assert [each.dtype for each in weights.values()] == [each.dtype for each in expected.values()]
    assert_same(expected, weights)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_receiver_holds_pefts_own_merge_and_the_model_is_untouched(variant, address):
    model = adapted(**VARIANTS[variant])
    weights, held = merged(model), {name: torch.zeros_like(each) for name, each in by_peft(model).items()}
    with Pair(address, held, delta=True) as pair:
        for mode in "dense", "delta", "delta":
            before = copy.deepcopy(step(model).state_dict())
            with torch.autocast("cpu"):
                report = pair.sync(weights)
            assert (report.mode, report.repaired) == (mode, ())
            assert_same(before, model.state_dict())
            assert_same(by_peft(model), held)
    assert_equal(weights, by_peft(model))


@pytest.mark.parametrize("dora", [False, True])
def test_it_follows_the_model_through_pefts_switches(dora, address):
    import peft

    model = adapted(use_dora=dora)
    weights, held = merged(model), base_model().state_dict()
    with Pair(address, held, delta=True) as pair:

        def check(expected=None):
            assert pair.sync(weights).repaired == ()
            assert_same(expected or by_peft(model), held)

        check()
        with model.disable_adapter():
            check(base_model().state_dict())
        model.add_adapter("second", peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **ATTENTION))
        model.set_adapter("second")
        check()
        model.base_model.set_adapter(["second", "default"])
        check()
        model.base_model.model.model.layers[0].self_attn.q_proj.set_scale("default", 0.5)
        check()
        expected = by_peft(model)
        model.merge_adapter()
        check(expected)
        model.unmerge_adapter()  # which leaves rounding errors in the base
        check()
        model.base_model.model.model.norm.weight = torch.nn.Parameter(torch.rand(64).bfloat16(), requires_grad=False)
        check()


def test_another_method_than_lora():
    import peft

    model = step(peft.get_peft_model(base_model(), peft.IA3Config()), 0.1)
    assert_equal(merged(model), by_peft(model))


def test_wrappers_and_injected_adapters():
    model = adapted()
    for wrapped in torch.compile(model), torch.nn.DataParallel(model), model.get_base_model():
        assert_equal(merged(wrapped), by_peft(model))


@pytest.mark.parametrize("shared", [False, True])
def test_adapters_on_tied_layers_give_the_policy_of_the_forward_pass(shared):
    from crosscard.sync.weights import manifest_of

    targets = ["embed_tokens"] if shared else ["lm_head"]
    model = adapted(dtype=torch.float32, tied=True, ensure_weight_tying=shared, target_modules=targets)
    weights, server, tokens = merged(model), base_model(dtype=torch.float32), torch.arange(9)[None]
    server.load_state_dict(dict(weights))
    torch.testing.assert_close(server(tokens).logits, model(tokens).logits)
    assert (manifest_of(weights.recipes().likenesses)[-1].tied_to is not None) == shared
    if shared:  # as moving the model would, untie what two parameters shared
        factor = model.get_output_embeddings().lora_B["default"].weight
        factor.data = factor.data * 2
        server.load_state_dict(dict(weights))
        torch.testing.assert_close(server(tokens).logits, model(tokens).logits)


def test_what_cannot_be_merged_is_refused_by_name():
    import peft

    with pytest.raises(UsageError, match="PromptTuningConfig trains a prompt"):
        merged(peft.get_peft_model(base_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)))
    with pytest.raises(UsageError, match=r"o_proj' has no bias"):
        merged(adapted(lora_bias=True))
    with pytest.raises(UsageError, match=r"cannot merge the adapter of 'model.layers.0.self_attn.q_proj'"):
        dict(merged(adapted(alora_invocation_tokens=[1], task_type="CAUSAL_LM")))
    model = adapted()
    layer = model.base_model.model.model.layers[1].mlp.up_proj.base_layer
    layer.__class__ = type("Linear4bit", (torch.nn.Linear,), {"__module__": "bitsandbytes.nn.modules"})
    with pytest.raises(UsageError, match=r"'model.layers.1.mlp.up_proj' is quantised \(bitsandbytes.*lora='adapter'"):
        merged(model)
