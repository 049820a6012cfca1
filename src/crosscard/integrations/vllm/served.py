"""Describes a vLLM worker's model to a trainer."""

from typing import Any

import torch

from crosscard.serving.policy.served import ServedModel
from crosscard.serving.policy.settings import settings_of
from crosscard.serving.target import ModelTarget

_8_BIT_NOISE = 0.04
_4_BIT_NOISE = 0.12


def describe(config: Any, target: ModelTarget) -> ServedModel:
    return ServedModel(
        settings=settings_of(config.model_config.hf_text_config),
        noise=_noise(config),
        tied=target.ties_output_layer(bool(getattr(config.model_config.hf_text_config, "tie_word_embeddings", False))),
        ties=target.ties,
        spare=target.spare,
        buffers=target.buffers,
    )


def _noise(config: Any) -> float:
    if method := config.model_config.quantization:
        return _8_BIT_NOISE if "8" in method and "4" not in method else _4_BIT_NOISE
    if (cache := config.cache_config.cache_dtype) not in ("auto", "float16", "bfloat16"):
        return _8_BIT_NOISE if "8" in cache else _4_BIT_NOISE
    return float(torch.finfo(config.model_config.dtype).eps / 2)
