"""Compares a checkpoint with what a server's workers read back from their live weights."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from crosscard.checkpoint.files import Checkpoint
from crosscard.checkpoint.push import Tensors, Track
from crosscard.errors import MismatchError
from crosscard.integrations.peft.adapter import Adapter, NotAnAdapter
from crosscard.integrations.vllm.server import VLLMControl
from crosscard.serving.readback import Reading, outcome
from crosscard.sync.format.manifest import TensorSpec, parse_dtype
from crosscard.sync.weights import manifest_of


@dataclass
class Comparison:
    """Each of a checkpoint's tensors, by what was found."""

    equal: list[str] = field(default_factory=list)
    different: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    """The server has no place for these."""
    unreadable: list[str] = field(default_factory=list)
    """The server holds these in a form of its own: quantised, or in another order."""


@dataclass
class Verdict:
    """Whether a server holds a checkpoint."""

    tensors: Comparison = field(default_factory=Comparison)
    mismatch: str | None = None
    """Why the checkpoint is of another model."""
    unheard: int = 0
    """Workers that gave no answer, as vLLM relays only those of its first data-parallel engine."""
    left_alone: str | None = None
    """On a server that holds an adapter beside its base, the one of the two that was not compared."""

    @property
    def equal(self) -> bool | None:
        """None where that cannot be told."""
        if self.mismatch or self.tensors.different or (self.tensors.absent and not self.unheard):
            return False
        return None if self.tensors.unreadable or self.unheard else True


def verify(checkpoint: Checkpoint, server: VLLMControl, track: Track) -> Verdict:
    server.inspect()
    return _verdict(server, checkpoint.manifest, track("Comparing", checkpoint.nbytes, checkpoint.stream()))


def verify_adapter(model: torch.nn.Module, wanted: Callable[[str], bool], server: VLLMControl, track: Track) -> Verdict:
    """Compare a PEFT model with the server's synced adapter, or where there is none, its merge with the weights."""
    from crosscard.integrations.peft.merged import MergedWeights  # which imports PEFT

    def name_of(name: str) -> str | None:
        return name if wanted(name) else None

    server.inspect()
    if (room := server.status.adapter) and room.in_use:
        try:
            tensors = Adapter(model, name_of).tensors(parse_dtype(room.dtype))
        except NotAnAdapter as obstacle:
            return Verdict(mismatch=f"The server holds a plain LoRA adapter, and here {obstacle}.")
        workers = server.read_back([])
        found = compare(tensors.items(), readings := [each for worker in workers for each in worker.readings])
        found.different += sorted({each.name for each in readings} - tensors.keys())
        return Verdict(found, unheard=server.workers - len(workers), left_alone="base")
    merged = MergedWeights(model).renamed(name_of)
    manifest = manifest_of(merged.recipes().likenesses)
    return _verdict(server, manifest, track("Comparing", sum(spec.nbytes for spec in manifest), merged.items()))


def _verdict(server: VLLMControl, manifest: Sequence[TensorSpec], tensors: Tensors) -> Verdict:
    try:
        workers = server.read_back(manifest)
    except MismatchError as error:
        return Verdict(mismatch=str(error))
    found = compare(tensors, (each for worker in workers for each in worker.readings))
    has_adapter = (room := workers[0].adapter) and room.in_use
    return Verdict(found, unheard=server.workers - len(workers), left_alone="adapter" if has_adapter else None)


def compare(tensors: Iterable[tuple[str, torch.Tensor]], readings: Iterable[Reading]) -> Comparison:
    """Each tensor is cast to the server's dtype, as a load would, and then compared by its bits."""
    held = defaultdict(list)
    for reading in readings:
        held[reading.name].append(reading)
    found = Comparison()
    for name, tensor in tensors:
        getattr(found, outcome(tensor, held[name]) if tensor.numel() else "equal").append(name)
    return found
