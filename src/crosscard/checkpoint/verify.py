"""Compares a checkpoint with what a server's workers read back from their live weights."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from crosscard.checkpoint.files import Checkpoint
from crosscard.checkpoint.push import Tensors, Track
from crosscard.errors import MismatchError
from crosscard.integrations.peft.adapter import Adapter, NotAnAdapter
from crosscard.integrations.vllm.server import VLLMServer
from crosscard.policy.reading import Reading, outcome
from crosscard.protocol import ReadBack
from crosscard.sync.format.manifest import TensorSpec, parse_dtype, some
from crosscard.sync.messages import rows_of
from crosscard.sync.weights import manifest_of


@dataclass
class Comparison:
    """Each of a checkpoint's tensors, by what was found."""

    equal: list[str] = field(default_factory=list)
    different: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    """The server has no place for these, or for a part of them."""
    unreadable: list[str] = field(default_factory=list)
    """The server holds these in a form of its own: quantised, or in another order."""
    unused: list[str] = field(default_factory=list)
    """The server drops these from any checkpoint, so they have no bearing on what it computes."""


@dataclass
class Verdict:
    """Whether a server holds a checkpoint."""

    tensors: Comparison = field(default_factory=Comparison)
    mismatch: str | None = None
    """Why the checkpoint is of another model."""
    left_alone: str | None = None
    """`adapter`, where the server holds one over the weights that were compared."""
    lacking: list[str] = field(default_factory=list)
    """The server's parameters for which there was nothing to compare."""
    excluded: list[str] = field(default_factory=list)

    @property
    def equal(self) -> bool | None:
        """True only if all that the server computes with was compared. None where that cannot be told."""
        if self.mismatch or self.tensors.different or self.tensors.absent:
            return False
        return None if self.tensors.unreadable or self.left_alone or self.lacking else True


def verify(checkpoint: Checkpoint, server: VLLMServer, track: Track, excluded: Sequence[str] = ()) -> Verdict:
    """`excluded` are the tensors of its files that `checkpoint` leaves out."""
    return _verdict(server, checkpoint.manifest, checkpoint.stream(), track, excluded)


def verify_adapter(model: torch.nn.Module, wanted: Callable[[str], bool], server: VLLMServer, track: Track) -> Verdict:
    """Compare a PEFT model with the server's synced adapter and its base, or where it has none, with its weights."""
    from crosscard.integrations.peft.merged import MergedWeights  # which imports PEFT

    excluded: dict[str, None] = {}

    def name_of(name: str) -> str | None:
        return name if wanted(name) else excluded.setdefault(name)

    if not ((room := server.inspect().adapter) and room.in_use):
        merged = MergedWeights(model).renamed(name_of)
        manifest = manifest_of(merged.recipes().likenesses)
        return _verdict(server, manifest, merged.items(), track, list(excluded))
    try:
        adapter = Adapter(model, name_of)
    except NotAnAdapter as obstacle:
        return Verdict(mismatch=f"The server holds a plain LoRA adapter, and here {obstacle}.")
    # A layer that is quantised here has no bits to compare, so the server's is left lacking.
    base, halves = adapter.base, adapter.tensors(parse_dtype(room.dtype))
    verdict = _verdict(
        server, manifest_of(base.tensors), base.tensors.items(), track, list(excluded), bool(base.layers)
    )
    readings = server.ask(ReadBack()).readings
    for kind, names in vars(compare(halves.items(), readings)).items():
        getattr(verdict.tensors, kind).extend(names)
    for name in sorted({each.name for each in readings} - halves.keys()):
        is_excluded = f"{name.rpartition('.')[0]}.weight" in excluded
        (verdict.lacking if is_excluded else verdict.tensors.different).append(name)
    verdict.left_alone = None
    return verdict


def _verdict(
    server: VLLMServer,
    manifest: Sequence[TensorSpec],
    tensors: Tensors,
    track: Track,
    excluded: Sequence[str],
    partial: bool = False,
) -> Verdict:
    try:
        answer = server.ask(ReadBack(rows_of(manifest)))
    except MismatchError as error:
        return Verdict(mismatch=str(error))
    readings, room = answer.readings, answer.status.adapter
    if not (excluded or partial) and (unfed := sorted({each.name for each in readings if each.gap == "unfed"})):
        return Verdict(mismatch=f"It lacks the server's {some(unfed)}.")
    return Verdict(
        compare(track("Comparing", sum(spec.nbytes for spec in manifest), tensors), readings),
        left_alone="adapter" if room and room.in_use else None,
        lacking=sorted({each.name for each in readings if each.gap in ("unfed", "left")}),
        excluded=list(excluded),
    )


def compare(tensors: Iterable[tuple[str, torch.Tensor]], readings: Iterable[Reading]) -> Comparison:
    """Each tensor is cast to the server's dtype, as a load would, and then compared by its bits."""
    held, unused = defaultdict(list), set()
    for reading in readings:
        if reading.gap is None:
            held[reading.name].append(reading)
        elif reading.gap == "unused":
            unused.add(reading.name)
    found = Comparison()
    for name, tensor in tensors:
        kind = outcome(tensor, held[name]) if tensor.numel() else "equal"
        if kind == "absent" and name in unused:
            kind = "unused"
        elif kind == "equal" and _values_read(held[name]) < tensor.numel():
            kind = "absent"  # workers take their shares of a tensor that is too large, and say nothing
        getattr(found, kind).append(name)
    return found


def _values_read(readings: Sequence[Reading]) -> int:
    return sum(math.prod(shape) for shape, _, _ in {(each.shape, each.strides, each.offset) for each in readings})
