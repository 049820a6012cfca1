"""Sends a trainer's PEFT model as it is, in place of TRL's stream of merged tensors."""

import functools
from typing import Any

from accelerate.utils import broadcast_object_list, is_peft_model

from crosscard.integrations import patching
from crosscard.integrations.trl.client import connection_of
from crosscard.trainer.check import is_sharded_model


def install() -> None:
    patching.apply_now("trl-lora", _patch)


def _patch(module: Any) -> None:
    stream = module.VLLMGeneration.sync_weights

    @functools.wraps(stream)
    def sync_weights(generation: Any) -> None:
        if "_crosscard_streams" not in vars(generation):
            generation._crosscard_streams = _needs_stream(generation)
        if generation._crosscard_streams:
            stream(generation)
        elif generation.accelerator.is_main_process:
            connection_of(generation.vllm_client).send(generation.model)

    module.VLLMGeneration.sync_weights = sync_weights


def _needs_stream(generation: Any) -> bool:
    """Whether TRL must gather the weights, or dequantise them for a merge. Every rank asks, and hears the same."""
    model, accelerator = generation.model, generation.accelerator
    if generation.mode != "server" or not is_peft_model(model):
        return True
    zero_3 = getattr(accelerator.state.deepspeed_plugin, "zero_stage", None) == 3
    if zero_3 or getattr(accelerator.state, "fsdp_plugin", None) or is_sharded_model(model):
        return True
    if not getattr(model, "is_quantized", False):
        return False
    alone = accelerator.is_main_process and connection_of(generation.vllm_client).sends_adapter_of(model)
    return not broadcast_object_list([alone])[0]
