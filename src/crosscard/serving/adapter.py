"""A version that is a LoRA adapter alone: how its tensors are named, and what a server needs to take one."""

from abc import abstractmethod
from typing import Literal

import msgspec
import torch

from crosscard.errors import UsageError
from crosscard.sync.receiver.target import Target

LoraMode = Literal["auto", "adapter", "merge"]

A = ".lora_A"
B = ".scaled_lora_B"
"""Not PEFT's name: the scaling factor is already in it, so a layer adds `B @ A` to its weight."""
WHOLE_ADAPTER = "the adapter alone is sent, whole"
"""The `dense_reason` of such a version."""


class AdapterTensors(dict[str, torch.Tensor]):
    """For each adapted layer, its name in the checkpoint plus `A`, as [rank, in], and plus `B`, as [out, rank]."""


class AdapterRoom(msgspec.Struct, frozen=True):
    """What a server that can take an adapter says of it."""

    name: str
    """The `model` of a request that generates from the adapter."""
    dtype: str
    in_use: bool = False
    """Whether the last version was an adapter."""
    base_is_merged: bool = False
    """Whether a sync has merged an adapter into the base, to which another must then not be added."""


class AdapterTarget(Target):
    """Where a server's worker keeps the adapter."""

    torn = False
    """Whether a version was opened and not verified."""
    base_is_merged = False

    @abstractmethod
    def forget(self) -> None:
        """A version of the base has taken the adapter's place. From now on the adapter adds nothing."""


def checked_mode(lora: LoraMode) -> LoraMode:
    if lora not in ("auto", "adapter", "merge"):
        raise UsageError(f"lora is {lora!r:.200}. Give 'auto', 'adapter' or 'merge'.")
    return lora
