"""The settings of a Hugging Face config that change what a model computes, though no weight shows them."""

import math
from collections.abc import Mapping
from typing import Any

# A list, because servers rewrite other settings as they load, and a false refusal stops a run.
_COMPARED = (
    *("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon"),
    *("hidden_act", "hidden_activation", "activation_function", "swiglu_limit", "use_parallel_residual"),
    *("num_attention_heads", "num_key_value_heads", "query_pre_attn_scalar", "clip_qkv", "no_rope_layers"),
    *("attn_logit_softcapping", "final_logit_softcapping", "logit_scale", "logits_scaling"),
    *("attention_multiplier", "embedding_multiplier", "residual_multiplier", "scale_embedding"),
    *("num_experts_per_tok", "norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group"),
)
_ROPE = (
    *("rope_type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    *("short_factor", "long_factor", "mrope_section"),
)
_ROPE_TYPES = {"mrope": "default", "su": "longrope", "deepseek_yarn": "yarn", "deepseek_llama_scaling": "yarn"}


def text_config(config: Any) -> Any:
    return getattr(config, "text_config", None) or config


def of_model(model: Any) -> dict[str, Any]:
    """The settings of a trainer's language model."""
    return settings_of(getattr(model, "config", None))


def settings_of(config: Any) -> dict[str, Any]:
    """The language model's settings, in the same form for transformers 4 and 5."""
    values = getattr(text_config(config), "__dict__", {})
    settings = {name: values[name] for name in _COMPARED if name in values}
    rope = values.get("rope_parameters") or values.get("rope_scaling") or {}
    by_layer = {kind: each for kind, each in rope.items() if isinstance(each, Mapping)}
    for kind, each in by_layer.items():
        settings |= {f"{name} ({kind})": value for name, value in _rope(each).items()}
    if not by_layer and (rope or "rope_theta" in values):
        older = {name: values[name] for name in ("rope_theta", "partial_rotary_factor") if values.get(name)}
        settings |= _rope(older | dict(rope))
    kinds = values.get("layer_types")
    slides = "sliding_attention" in kinds if kinds else values.get("use_sliding_window", True)
    if slides and values.get("sliding_window"):
        settings["sliding_window"] = values["sliding_window"]
    return {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items()}


def differences(trainer: Mapping[str, Any], server: Mapping[str, Any]) -> list[str]:
    """Each setting that both have, with different values."""
    return [
        f"{name} is {value!r:.80} in the trainer and {server[name]!r:.80} in the server"
        for name, value in trainer.items()
        if name in server and not _same(value, server[name])
    ]


def _rope(parameters: Mapping[str, Any]) -> dict[str, Any]:
    kind = parameters.get("rope_type") or parameters.get("type") or "default"
    found = {name: parameters[name] for name in _ROPE if parameters.get(name) is not None}
    return found | {"rope_type": _ROPE_TYPES.get(kind, kind)}


def _same(one: object, other: object) -> bool:
    if isinstance(one, int | float) and isinstance(other, int | float):
        return math.isclose(one, other, rel_tol=1e-6)
    return one == other
