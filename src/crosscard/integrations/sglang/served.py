"""Describes an SGLang rank's model to a trainer."""

from typing import Any

import torch

from crosscard.model.target import ModelTarget
from crosscard.policy import saved, settings
from crosscard.policy.generation import Generation, sampling_of
from crosscard.policy.served import ServedModel, noise_of

_RESTATED = r"(.*\.)?(\w*(heads|head_dim|intermediate_size\w*)|projector_input_dim|topk_group)|per_layer_config\..*"
"""SGLang pads sizes to divide among its ranks, and has forms of its own for Gemma 4's heads and DeepSeek's groups."""


def describe(runner: Any, target: ModelTarget) -> ServedModel:
    config = runner.model_config
    file = saved.read(config.model_path, config.revision, "config.json")
    taken = config.get_default_sampling_params()
    adds = Generation(sampling={name: value for name, value in sampling_of(taken).items() if name in taken})
    overrides = config.model_override_args or {}
    return ServedModel(
        settings=settings.of_server(config.hf_config, file, overrides, config.context_len, adds, _RESTATED),
        noise=_noise(runner),
        tied=target.ties_output_layer(bool(getattr(config.hf_text_config, "tie_word_embeddings", False))),
        ties=target.ties,
        spare=target.spare,
        buffers=target.buffers,
    )


def _noise(runner: Any) -> float:
    """Only its cache can be quantised: a model with quantised weights is refused."""
    cache = runner.kv_cache_dtype
    if cache.itemsize > 1:
        return float(torch.finfo(runner.model_config.dtype).eps / 2)
    bits = 4.0 if cache == getattr(torch, "float4_e2m1fn_x2", None) else 8.0
    pool = getattr(runner, "token_to_kv_pool", None)
    pool = getattr(pool, "full_kv_pool", pool)
    if isinstance(keys := getattr(pool, "k_buffer", None), list) and keys and (size := getattr(pool, "head_dim", 0)):
        bits = min(bits, max(2, 8 * keys[0].itemsize * keys[0].shape[-1] / size))
    return noise_of(bits)
