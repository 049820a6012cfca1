"""The served model: Qwen2.5-1.5B's shape, scaled in width to a size."""

import math
from typing import Any

from crosscard.bench.shapes import FULL_BYTES, LAYERS, Group, decoder_groups

MAX_TOKENS = 4096
_HEAD = 128


def config_for(nbytes: float) -> dict[str, Any]:
    """The checkpoint's config.json. Its sizes are ones that vLLM's kernels take without padding."""
    scale = round(math.sqrt(nbytes / FULL_BYTES), 3)
    heads = max(1, round(12 * scale))
    return {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "torch_dtype": "bfloat16",
        "tie_word_embeddings": True,
        "max_position_embeddings": MAX_TOKENS,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": heads,
        "num_key_value_heads": 1 if heads % 2 else 2,
        "hidden_size": heads * _HEAD,
        "intermediate_size": max(1, round(8960 * scale / 64)) * 64,
        "vocab_size": max(4, round(151936 * scale / 64)) * 64,
    }


def groups_for(nbytes: float) -> list[Group]:
    """The trainer's tensors by their checkpoint names, in the groups that the server fuses."""
    config = config_for(nbytes)
    keys = config["num_key_value_heads"] * _HEAD
    groups = decoder_groups(config["hidden_size"], keys, config["intermediate_size"], config["vocab_size"])
    return [{_checkpoint_name(name): shape for name, shape in group.items()} for group in groups]


def parameter_name(group: Group) -> str:
    """The server's parameter that holds `group`."""
    return next(iter(group)).replace("q_proj", "qkv_proj").replace("gate_proj", "gate_up_proj")


def _checkpoint_name(name: str) -> str:
    *layer, module, kind = name.split(".")
    if module.endswith("_proj"):
        layer.append("mlp" if module in ("gate_proj", "up_proj", "down_proj") else "self_attn")
    return ".".join(["model", *layer, module, kind])
