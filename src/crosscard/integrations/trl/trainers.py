"""The trainers of this process that generate from a server, and the client through which each syncs."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

known: WeakSet[Any] = WeakSet()


def client_of(trainer: Any) -> Any:
    """A `VLLMClient`, or what stands in for a `WeightTransferClient`. Only the main process has one."""
    generation = getattr(trainer, "vllm_generation", trainer)
    return getattr(trainer, "weight_transfer", None) or getattr(generation, "vllm_client", None)


def owner_of(part: object) -> Any:
    """The trainer with this client, or this `VLLMGeneration`."""
    return next((each for each in known if part in (client_of(each), getattr(each, "vllm_generation", each))), None)


def sender_of(trainer: Any) -> Callable[[], None] | None:
    """What has a synchronous trainer send its weights. Call it on every rank."""
    generation = getattr(trainer, "vllm_generation", None)
    return generation.sync_weights if generation else getattr(trainer, "_move_model_to_vllm", None)  # type: ignore[no-any-return,unused-ignore]


def runs_alone(trainer: Any) -> bool:
    """Whether one rank can run the model without the others."""
    parallel = getattr(trainer.accelerator, "parallelism_config", None)
    split = parallel is not None and parallel.total_size > parallel.dp_replicate_size
    return not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or split)
