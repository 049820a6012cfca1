"""A version that is a LoRA adapter: how its tensors are named, and what a server needs to take one."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Literal

import msgspec
import torch

from crosscard.errors import MismatchError, UsageError
from crosscard.sync.receiver.target import Target

LoraMode = Literal["auto", "adapter", "merge"]
Shapes = Mapping[str, tuple[int, ...]]

A = ".lora_A"
B = ".scaled_lora_B"
"""Not PEFT's name: the scaling factor is already in it, so a layer adds `B @ A` to its weight."""
WHOLE_ADAPTER = "the adapter alone is sent, whole"
"""The `dense_reason` of such a version."""


class AdapterTensors(dict[str, torch.Tensor]):
    """For each adapted layer, its name in the checkpoint plus `A`, as [rank, in], and plus `B`, as [out, rank]."""

    of_base: Sequence[str] = ()
    """The names of its other tensors: those of the base that a server lacks."""


class NotAdapted(MismatchError):
    """The server has the layer, but takes no adapter for it."""


class AdapterRoom(msgspec.Struct, frozen=True):
    """What a server that can take an adapter says of it."""

    name: str
    """The `model` of a request that generates from the adapter."""
    dtype: str
    in_use: bool = False
    """Whether the last version was an adapter."""
    is_policy: bool = True
    """Whether a request that names no adapter is given this one."""


class Probe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An adapter with these `shapes` that is zero but in `layers`. With no shapes, the probe is over."""

    NUMBERS: ClassVar[int] = 1 << 29

    number: Annotated[int, msgspec.Meta(ge=0, lt=1 << 29)]
    """Drawn at random, and listed nowhere, so that only its own trainer can name it."""
    shapes: dict[str, tuple[int, ...]] = {}
    layers: list[str] = []
    gain: Annotated[float, msgspec.Meta(ge=0, le=1024)] = 0.0
    """What it adds to a layer's output, as a multiple of a typical layer's."""
    after_prompt: bool = False
    """Whether it stays zero for its next step."""


class Probed(msgspec.Struct, frozen=True):
    """What a server made of a probe's shapes."""

    obstacle: str | None = None
    """Why it takes no such adapter."""
    silent: list[str] = []
    """The layers that text does not pass through."""


class AdapterTarget(Target):
    """Where a server's worker keeps the adapter."""

    torn = False
    """Whether a version was opened and not verified."""

    @abstractmethod
    def verified(self) -> None:
        """The version that was opened is whole."""

    @abstractmethod
    def forget(self) -> None:
        """A version of the base has taken the adapter's place. From now on the adapter adds nothing."""


def kind_of(layer: str) -> str:
    """A layer's name, without its place in the stack."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", layer)


def checked_mode(lora: LoraMode) -> LoraMode:
    if lora not in ("auto", "adapter", "merge"):
        raise UsageError(f"lora is {lora!r:.200}. Give 'auto', 'adapter' or 'merge'.")
    return lora
