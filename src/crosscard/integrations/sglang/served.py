"""Describes an SGLang rank's model to a trainer."""

from typing import Any

import torch

from crosscard.serving.policy.served import NOISE_OF_4_BITS, NOISE_OF_8_BITS, ServedModel
from crosscard.serving.policy.settings import settings_of
from crosscard.serving.target import ModelTarget


def describe(runner: Any, target: ModelTarget) -> ServedModel:
    config, cache = runner.model_config, runner.kv_cache_dtype
    noise = float(torch.finfo(config.dtype).eps / 2)
    if cache.itemsize == 1:
        noise = NOISE_OF_4_BITS if "float4" in str(cache) else NOISE_OF_8_BITS
    return ServedModel(
        settings=settings_of(config.hf_text_config),
        noise=noise,
        tied=target.ties_output_layer(bool(getattr(config.hf_text_config, "tie_word_embeddings", False))),
        ties=target.ties,
        spare=target.spare,
        buffers=target.buffers,
    )
