"""TRL's `VLLMGeneration`: a whole model is read where it lies, and a lost server is waited for on every rank."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from crosscard.integrations.patching import ALL_TRL, Patch
from crosscard.integrations.trl import retries
from crosscard.integrations.trl.connection import connection_of
from crosscard.integrations.trl.saving import SAVING
from crosscard.trainer.check import is_sharded_model

LORA = Patch(
    "trl-lora",
    "trl",
    ("trl.generation.vllm_generation",),
    "A PEFT model must be sent as it is, without TRL's merge, and every rank must wait for a server that restarts.",
    ALL_TRL,
    "report",
    needs=("VLLMGeneration._iter_named_params",),
)


@LORA.wraps("VLLMGeneration.sync_weights")
def _sync_weights(stream: Callable[[], None], generation: Any) -> None:
    from accelerate.utils import is_peft_model

    def send_model() -> None:
        if generation.accelerator.is_main_process:
            weights = generation.model if is_peft_model(generation.model) else dict(generation._iter_named_params())
            with retries.deferring(generation.vllm_client):
                connection_of(generation.vllm_client).send(weights)

    if generation.mode != "server":
        return stream()
    if "_crosscard_streams" not in vars(generation):
        generation._crosscard_streams = _needs_stream(generation)
    retries.together(generation, stream if generation._crosscard_streams else send_model)


@LORA.wraps("VLLMGeneration.generate")
def _generate(generate: Callable[..., Any], generation: Any, *args: Any, **kwargs: Any) -> Any:
    attempt = partial(generate, *args, **kwargs)
    if generation.mode != "server":
        return attempt()
    saving = generation.model.training and vars(generation).get(SAVING)
    with saving.generating() if saving else nullcontext():
        return retries.together(generation, attempt, generation.sync_weights)


def _needs_stream(generation: Any) -> bool:
    """Whether TRL must gather the weights, or dequantise them for a merge. Every rank asks, and hears the same."""
    from accelerate.utils import broadcast_object_list, is_peft_model

    model, accelerator = generation.model, generation.accelerator
    zero_3 = getattr(accelerator.state.deepspeed_plugin, "zero_stage", None) == 3
    if zero_3 or getattr(accelerator.state, "fsdp_plugin", None) or is_sharded_model(model):
        return True
    if not getattr(model, "is_quantized", False):
        return False
    if not is_peft_model(model):
        return True
    alone = accelerator.is_main_process and connection_of(generation.vllm_client).sync.sends_adapter_of(model)
    return not broadcast_object_list([alone])[0]
