"""Keeps a trainer off the server's cards when it can see them."""

import os
from collections.abc import Callable
from typing import Any

import torch

from crosscard.errors import UsageError
from crosscard.integrations.patching import ALL_TRL, Patch

DEVICE_MAP = Patch(
    "device-map",
    "trl",
    ("transformers.modeling_utils",),
    "An automatic device map must keep off the server's cards.",
    ALL_TRL,
    "refuse",
)
_SPREADING_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
_MASKS = ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR", "CUDA_VISIBLE_DEVICES")


def trainer_cards() -> int | None:
    """How many leading indices are the trainer's, or None where all that it sees are."""
    text = os.environ.get("CROSSCARD_TRAINER_CARDS", "").strip()
    if not text:
        # With nothing hidden, the server's card is in view, and the trainer has no claim beyond one for each rank.
        return None if any(name in os.environ for name in _MASKS) else max(_local_ranks(), _local_rank() + 1)
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise UsageError(
            f"CROSSCARD_TRAINER_CARDS is {text!r}. Set it to the number of the trainer's cards, or unset it."
        )
    if _local_rank() >= int(text):
        raise UsageError(
            f"Local rank {_local_rank()} would take a card of the server's, as the trainer has {text}. Launch at most "
            f"{text} process(es), for example with `accelerate launch --num_processes {text}`."
        )
    return int(text)


def placement(options: dict[str, Any]) -> dict[str, Any]:
    """`from_pretrained`'s options, with a device map that would spread over all cards kept to the trainer's."""
    cards = trainer_cards()
    if options.get("device_map") not in _SPREADING_MAPS or not torch.accelerator.is_available():
        return options
    # TRL makes this change for several CUDA ranks, and leaves it out for XPU.
    if cards == 1 or _local_ranks() > 1:
        return options | {"device_map": {"": _local_rank()}}
    if cards is None or options.get("max_memory") is not None:
        return options
    device = torch.get_device_module(torch.accelerator.current_accelerator())
    return options | {"max_memory": {index: device.mem_get_info(index)[0] for index in range(cards)}}


def confine(config: Any) -> None:
    """Stop `Trainer` from using `DataParallel`, which takes every visible card."""
    if trainer_cards() is not None and config.n_gpu > 1:
        config._n_gpu = 1


@DEVICE_MAP.wraps("PreTrainedModel.from_pretrained")
def _from_pretrained(load: Callable[..., Any], kind: type, /, *args: Any, **kwargs: Any) -> Any:
    return load(*args, **placement(kwargs))


def _local_rank() -> int:
    return max(0, int(os.environ.get("LOCAL_RANK", "0")))


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
