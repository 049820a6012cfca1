"""Describes a vLLM worker's model to a trainer."""

from typing import Any

import torch

from crosscard.serving.policy.served import NOISE_OF_4_BITS, NOISE_OF_8_BITS, ServedModel
from crosscard.serving.policy.settings import settings_of
from crosscard.serving.target import ModelTarget


def describe(worker: Any, target: ModelTarget) -> ServedModel:
    config = worker.vllm_config
    return ServedModel(
        settings=settings_of(config.model_config.hf_text_config),
        noise=_noise(config),
        tied=target.ties_output_layer(bool(getattr(config.model_config.hf_text_config, "tie_word_embeddings", False))),
        ties=target.ties,
        spare=target.spare,
        buffers=target.buffers,
    )


def describe_base(worker: Any) -> ServedModel:
    """For a trainer that sends an adapter, which the server holds apart even where it ties the layers under it."""
    config = worker.vllm_config
    return ServedModel(settings=settings_of(config.model_config.hf_text_config), noise=_noise(config))


def _noise(config: Any) -> float:
    if method := config.model_config.quantization:
        return NOISE_OF_8_BITS if "8" in method and "4" not in method else NOISE_OF_4_BITS
    if (cache := config.cache_config.cache_dtype) not in ("auto", "float16", "bfloat16"):
        return NOISE_OF_8_BITS if "8" in cache else NOISE_OF_4_BITS
    return float(torch.finfo(config.model_config.dtype).eps / 2)
