"""Which settings make two models differ, in whatever form each side holds them."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, GenerationConfig

from crosscard.integrations.sglang.served import describe
from crosscard.policy import settings
from crosscard.policy.generation import Generation
from crosscard.policy.served import ServedModel, merged, noise_of

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 256}
WINDOW = {"use_sliding_window": True, "sliding_window": 128, "max_window_layers": 0}


def config(kind="qwen2", **values):
    return AutoConfig.for_model(kind, **copy.deepcopy(values))


def saved(config):
    return json.loads(config.to_json_string())


def server(live, file=None, overrides=None, longest=512, **more):
    return settings.of_server(live, file or saved(live), overrides or {}, longest, Generation(), **more)


def names(own, served):
    """Of the settings that differ, once both sides' have travelled."""
    own = own if isinstance(own, dict) else settings.settings_of(own)
    own, served = (json.loads(json.dumps(each, allow_nan=False)) for each in (own, served))
    return [each.partition(" is ")[0] for each in settings.differences(own, served)]


@pytest.mark.parametrize(
    ("kind", "change", "name"),
    [
        ("qwen2", WINDOW, "sliding_window"),
        ("qwen2", {"never_heard_of": 3}, "never_heard_of"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"rope_parameters": YARN}, "rope.factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "rope.partial_rotary_factor"),
        ("mistral", {"sliding_window": 16}, "sliding_window"),
        ("olmo", {"clip_qkv": 8.0}, "clip_qkv"),
        ("gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping"),
        ("gemma3_text", {"rope_local_base_freq": 5.0}, "rope_theta (sliding_attention)"),
        ("falcon_h1", {"mlp_multipliers": [1.0, 2.0]}, "mlp_multipliers[1]"),
        ("mamba2", {"time_step_limit": (0.0, 1.0)}, "time_step_limit[1]"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gemma3", {"vision_config": {"hidden_act": "relu"}}, "vision_config.hidden_act"),
        ("llava", {"vision_feature_layer": -1}, "vision_feature_layer"),
        ("llava", {"image_token_index": 5}, "image_token_index"),
    ],
)
def test_a_setting_is_named_whichever_side_has_it(kind, change, name):
    usual, changed = config(kind), config(kind, **change)
    assert not names(usual, server(usual)) and not names(changed, server(changed))
    assert name in names(changed, server(usual))
    assert name in names(usual, server(changed))


def test_another_architecture_with_the_same_tensors_is_named():
    assert "model_type" in names(config("llama"), server(config("gemma")))


def test_what_trainers_rewrite_is_no_mismatch():
    own = config("qwen3_moe")
    own.update({"bos_token_id": None, "eos_token_id": [1, 2], "pad_token_id": 7, "use_cache": False, "vocab_size": 9})
    own.update({"attention_dropout": 0.1, "dtype": torch.float16, "_attn_implementation": "eager"})
    own.update({"output_router_logits": True, "router_aux_loss_coef": 0.0, "gradient_checkpointing": True})
    own.update({"quantization_config": {"bits": 4}, "architectures": ["FSDPModel"], "unsloth_version": "1"})
    own.update({"num_labels": 1, "max_position_embeddings": 99, "name_or_path": "elsewhere"})
    assert not names(own, server(config("qwen3_moe")))


def test_the_longest_sequence_counts_where_rope_reads_it():
    short, long = (
        config("llama", max_position_embeddings=longest, rope_scaling={"rope_type": "dynamic", "factor": 2.0})
        for longest in (64, 128)
    )
    assert names(short, server(long)) == ["rope.max_position_embeddings"]


def test_a_window_counts_only_where_a_request_can_reach_it():
    assert not names(config(**WINDOW), server(config(), longest=128))
    assert not names(config(**WINDOW | {"max_window_layers": 32}), server(config()))
    assert names(config(), server(config(), window=128))[0] == "sliding_window"
    assert names(config(**WINDOW | {"max_window_layers": 4}), server(config(**WINDOW))) == ["layer_types"]


def test_a_servers_own_notes_do_not_count_and_its_overrides_do():
    live = config("llama")
    file = saved(live)
    live.update({"context_len": 512, "v_head_dim": 128, "logit_scale": 2.0})
    assert not names(config("llama"), server(live, file))
    assert names(config("llama"), server(live, file, {"logit_scale": 2.0})) == ["logit_scale"]
    assert not names(config("llama"), settings.of_server(live, None, {}, 512, Generation()))  # its file is gone


def test_a_file_that_changed_since_the_server_read_it_is_not_believed():
    own = config("llama", logit_scale=2.0, rms_norm_eps=0.5)
    assert set(names(own, server(config("llama"), saved(own)))) == {"logit_scale", "rms_norm_eps"}


@pytest.mark.parametrize("kind", ["gemma3", "qwen2_5_vl", "qwen3_5"])
def test_a_side_without_towers_is_compared_by_its_language_model(kind):
    whole = config(kind)
    text = copy.deepcopy(whole.text_config)
    assert not names(text, server(whole)) and not names(whole, server(text))
    text.rms_norm_eps = 0.5
    assert names(text, server(whole)) == names(whole, server(text)) == ["rms_norm_eps"]


class Older:
    """A config of Transformers 4."""

    from_pretrained = None

    def __init__(self, rope_theta=1e4, **values):
        vars(self).update(values, rope_theta=rope_theta, top_k=50, torchscript=False, head_dim=None)


def test_transformers_4_and_5_agree_on_one_file():
    file = saved(config("gemma3_text"))
    del file["rope_parameters"], file["head_dim"]
    file |= {"rope_theta": 5e5, "rope_local_base_freq": 1e3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    old, new = Older(**file), config(file["model_type"], **{k: v for k, v in file.items() if k != "model_type"})
    assert not names(old, server(new, file)) and not names(new, server(old, file))
    old.rope_local_base_freq = 1e4
    assert names(old, server(new, file)) == names(new, server(old, file)) == ["rope_theta (sliding_attention)"]


def test_transformers_4_misreads_the_rope_that_5_saved():
    new = config("llama", rope_theta=5e5)
    assert "rope_theta" in names(Older(**saved(new)), server(new))
    new = config("llama", rope_parameters=YARN)
    assert "rope.factor" in names(Older(**saved(new)), server(new))


class Renaming(SimpleNamespace):
    """A later release's class, with a name of its own for one kind of layer, and another default."""

    def __init__(self, kinds, eps=1e-6):
        super().__init__(kinds=[kind.replace("sparse", "indexed") for kind in kinds], eps=eps)


def test_two_classes_may_word_one_file_differently_but_not_fill_it_in_so():
    file = {"kinds": ["sparse", "dense"]}
    served = server(SimpleNamespace(**file, eps=1e-5), file)
    assert names(Renaming(**file), served) == ["eps"]
    assert names(Renaming(["dense", "dense"], 1e-5), served) == ["kinds[0]"]


def test_legacy_names_of_rope_are_the_same():
    old = SimpleNamespace(rope_theta=10000, rope_scaling={"type": "mrope", "mrope_section": (1, 2)})
    new = SimpleNamespace(rope_parameters={"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 2]})
    assert not names(old, settings.settings_of(new))


def test_a_config_that_no_class_knows_is_compared_as_it_was_saved():
    file = {"model_type": "unheard_of", "scale": 2}
    served = server(SimpleNamespace(**file, filled_in=1), file)
    assert not names(settings.settings_of(file), served)
    assert names(settings.settings_of(file | {"scale": 3}), served) == ["scale"]
    assert not names(settings.settings_of(None), served) and not names(config(), {})


def test_a_live_trainer_is_refused_for_what_its_requests_do_not_undo():
    model = SimpleNamespace(config=config(), generation_config=GenerationConfig(do_sample=True, top_k=20))

    def found(sets_sampling, **adds):
        served = settings.of_server(model.config, None, {}, 512, Generation(**adds))
        return " ".join(settings.differences(settings.of_model(model, sets_sampling), served))

    assert not found(True, sampling={"temperature": 0.6, "repetition_penalty": 1.1}, stops=[5])
    assert not found(False, sampling={"top_k": 20}) and not found(False, sampling={"top_k": 0})
    assert "repetition_penalty is 1.0" in found(False, sampling={"repetition_penalty": 1.1})
    assert "presence_penalty is 0.0" in found(True, sampling={"presence_penalty": 1.5})
    assert "Ban" in found(True, processors=["mine:Ban"])


@pytest.mark.parametrize(
    ("cache", "columns", "noise"),
    [(torch.bfloat16, 64, 2**-8), (torch.float8_e4m3fn, 64, noise_of(8)), (torch.uint8, 32, noise_of(4))],
)
def test_sglang_is_described_by_what_it_was_given_and_holds(cache, columns, noise, tmp_path):
    live = config(num_attention_heads=32)
    live.save_pretrained(tmp_path)
    live.update({"num_attention_heads": 36, "original_num_attention_heads": 32, "context_len": 9, "rms_norm_eps": 0.5})
    model = SimpleNamespace(hf_config=live, hf_text_config=live, model_path=str(tmp_path), revision=None, context_len=9)
    vars(model).update(
        dtype=torch.bfloat16, model_override_args={"rms_norm_eps": 0.5}, get_default_sampling_params=dict
    )
    pool = SimpleNamespace(k_buffer=[torch.empty(1, 2, columns, dtype=cache)], head_dim=64)
    runner = SimpleNamespace(model_config=model, kv_cache_dtype=cache, token_to_kv_pool=pool)
    served = describe(runner, SimpleNamespace(ties_output_layer=bool, ties=(), spare=(), buffers=()))
    assert served.noise == noise
    assert names(config(), served.settings) == ["rms_norm_eps"]


def test_the_coarsest_stage_of_a_pipeline_gives_the_noise():
    assert merged([ServedModel(noise=0.004), ServedModel(noise=0.12)]).noise == 0.12
