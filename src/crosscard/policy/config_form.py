"""A Hugging Face config in one form, whichever release of Transformers or of a server holds it."""

import math
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import msgspec

Values = dict[str, Any]

_CANNOT_MATTER = re.compile(
    "|".join(
        (
            # Where it came from, and notes that tools leave
            r"_.*|(transformers|peft|trl|torch|vllm)_version|.*_path|architectures|auto_map|custom_pipelines|prefix",
            r"(tokenizer|processor)_class|keys_to_ignore_at_inference|ignore_keys_at_rope_validation",
            r"unsloth.*|transformers\.js_config|is_llama_config|model_name|task_specific_params|finetuning_task",
            # Precision, kernels and placement
            r"(.*_)?dtype|use_bfloat16|.*quantization.*|compression_config|.*_implementation|(use_)?flash_attn.*",
            r"use_(mamba_kernels|mambapy|associative_scan|kernels)|mamba_chunk_size|chunk_size_feed_forward",
            r".*_[tpe]p_plan|distributed_config|fusion_config|pretraining_tp|ep_size|torchscript|tf_legacy_loss|pruned_heads",
            # Training, and the first values of the weights
            r".*(dropout|pdrop|layerdrop|drop_path|drop_rate|jitter).*|(.*_)?(loss|aux)(_.*)?|ignore_index",
            r"initializer_.*|init_(std|device|method)|.*_init_(value|std)|rescale_prenorm_residual|.*checkpointing.*",
            # What a forward pass returns, and heads that do not generate
            r"use_cache|cache_implementation|return_dict.*|output_(attentions|hidden_states|router_logits|scores|past)",
            r"(num_)?logits_to_keep|id2label|label2id|num_labels|problem_type|summary_.*|value_head_prefix",
            r"num_nextn_predict_layers|(.*_)?mtp(_.*)?|is_decoder|tie_encoder_decoder",
            # Trainers rewrite these. The tokens that stop a request are in the generation config.
            r"(forced_)?(bos|eos|pad|sep|unk|cls|mask|decoder_start)_token_id",
            # Transformers 4 kept the defaults of `generate` here.
            r"(max|min)_length|do_sample|early_stopping|num_(beams|beam_groups|return_sequences)|temperature|top_p",
            r"typical_p|.*_penalty|.*no_repeat_ngram_size|bad_words_ids|remove_invalid_values|.*suppress_tokens",
            # The tensors themselves are compared for these.
            r"vocab_size|tie_word_embeddings|tie_embedding",
            # A limit on a request, but for RoPE's use of it
            r"max_position_embeddings",
            # Compared at the top alone, as towers go by several names
            r"model_type",
        )
    )
)
_MATTER_HERE = (("phimoe", "router_jitter_noise"),)
_OLDER_DEFAULTS = {"top_k": 50, "add_cross_attention": False, "is_encoder_decoder": False}
"""Transformers 4 puts these in every config. Another value is the model's own."""
_INNER = ("thinker_config", "text_config", "llm_config", "language_config")
"""The way down to a language model's own config."""
_ROPE_TYPES = {"mrope": "default", "axial": "default", "su": "longrope"}
_ROPE_TYPES |= {"deepseek_yarn": "yarn", "deepseek_llama_scaling": "yarn"}
_ROPE_NAMES = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
    "original_max_position_embeddings": ("original_max_position_embeddings",),
}
_ROPE_DEFAULTS = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_LAYER_KINDS = {"attention": "full_attention", "mamba": "linear_attention", "conv": "linear_attention"}


class Form(msgspec.Struct):
    """Settings by name, with dots in the names of nested ones. None stands for one that is lacking."""

    text: Values = {}
    """The language model's."""
    outer: Values = {}
    """Those of its towers, and of what joins them to it."""


def plain(value: Any) -> Any:
    """`value` as JSON can carry it."""
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, float) and not math.isfinite(value):  # as Transformers 5 writes it
        return {"__float__": str(value).replace("inf", "Infinity").replace("nan", "NaN")}
    if isinstance(value, int) and abs(value) >= 2**63:
        return float(value)
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Mapping):
        return {str(name): plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(plain, sorted(value, key=str) if isinstance(value, set | frozenset) else value))
    if isinstance(value, type) or callable(value):
        return getattr(value, "__name__", type(value).__name__)
    if convert := getattr(value, "to_dict", None) or getattr(value, "tolist", None):
        return plain(convert())
    if hasattr(value, "__dict__") and type(value).__module__ in ("types", "argparse"):
        return plain(vars(value))
    return str(value).removeprefix("torch.") if type(value).__module__ == "torch" else type(value).__name__


def values_of(config: Any) -> Values:
    """All that a config holds."""
    known = isinstance(config, Mapping) or hasattr(config, "to_dict")
    values: Values = plain(config if known else getattr(config, "__dict__", {}))
    return values


def restored(value: Any) -> Any:
    """A copy of what `plain` made, for a config's class to read."""
    if isinstance(value, dict):
        return float(value["__float__"]) if "__float__" in value else {k: restored(v) for k, v in value.items()}
    return list(map(restored, value)) if isinstance(value, list) else value


def levels(values: Values) -> list[Values]:
    """The configs from the outermost down to the language model's."""
    inner = next((values[name] for name in _INNER if isinstance(values.get(name), dict)), None)
    return [values] if inner is None else [values, *levels(inner)]


def layer_kinds(values: Values) -> list[str]:
    kinds = values.get("layer_types") or []
    return list(map(str, kinds if isinstance(kinds, list) else [kinds]))


def form_of(values: Values, older: bool = False) -> Form:
    """`older` is for a model of Transformers 4, which carries `rope_parameters` along without reading them."""
    own = ({name: value for name, value in each.items() if name not in _INNER} for each in levels(values))
    *outer, text = (dict(_flat(each, older)) for each in own)
    # Some classes repeat the language model's settings outside it, where nothing reads them.
    return Form(text, {name: value for each in outer for name, value in each.items() if name not in text})


def _flat(values: Values, older: bool) -> Iterator[tuple[str, Any]]:
    values = {name: value for name, value in values.items() if value is not None}
    yield from _rope(values, older)
    for name, value in values.items():
        if _CANNOT_MATTER.fullmatch(name) and (values.get("model_type"), name) not in _MATTER_HERE:
            continue
        if value == _OLDER_DEFAULTS.get(name):
            continue
        if isinstance(value, dict) and "__float__" not in value:
            yield from ((f"{name}.{inner}", each) for inner, each in _flat(value, older))
        elif isinstance(value, list) and all(isinstance(each, str) for each in value):
            yield name, [_LAYER_KINDS.get(each, each) for each in value]
        else:
            yield name, value


def _rope(values: Values, older: bool) -> Iterator[tuple[str, Any]]:
    """Takes RoPE's settings out of `values`."""
    newer, scaling = values.pop("rope_parameters", None), values.pop("rope_scaling", None)
    rope = (scaling if older and "rope_theta" in values else newer or scaling) or {}
    if not isinstance(rope, dict):
        yield "rope_scaling", rope
        return
    beside = {name: values.pop(each) for name, known in _ROPE_NAMES.items() for each in known if each in values}
    local = values.pop("rope_local_base_freq", None)
    if by_layer := {kind: each for kind, each in rope.items() if isinstance(each, dict)}:
        by_layer = {kind: each for kind, each in by_layer.items() if kind in layer_kinds(values)} or by_layer
    elif local:
        by_layer = {"full_attention": rope, "sliding_attention": {"rope_theta": local}}
    elif rope or "rope_theta" in beside:
        by_layer = {"": rope}
    for kind, each in by_layer.items():
        for name, value in _one_rope(beside, each, values.get("max_position_embeddings")).items():
            name = name if name.startswith(("rope_", "mrope_")) else f"rope.{name}"
            yield f"{name} ({kind})" if kind else name, value


def _one_rope(beside: Values, parameters: Values, longest: int | None) -> Values:
    found: Values = {"rope_theta": 1e4} | beside
    found |= {name: value for name, value in parameters.items() if value is not None}
    kind = str(found.get("rope_type") or found.get("type", "default"))
    kind = found["rope_type"] = _ROPE_TYPES.get(kind, kind)
    found.pop("type", None)
    if kind in ("default", "linear"):
        found.pop("original_max_position_embeddings", None)
    elif kind == "dynamic" or (kind in ("yarn", "longrope") and "factor" not in found):
        found["max_position_embeddings"] = longest
    if kind in ("yarn", "longrope", "llama3"):
        found.setdefault("original_max_position_embeddings", longest)
    return {name: value for name, value in found.items() if value != _ROPE_DEFAULTS.get(name)}
