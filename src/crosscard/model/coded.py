"""Finds the layers that a server quantises to 8 bits with one scale, so that they can travel as codes."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol, runtime_checkable

import torch

from crosscard.model.fit import Fit
from crosscard.model.trace import Copy
from crosscard.sync.codec.coder import Coder, Named, tabulate
from crosscard.sync.device import Device
from crosscard.sync.format.coding import CodedLayer, Coding, Piece
from crosscard.sync.format.route import Route

SCALE = "_scale"
"""What follows a weight's name in its scale's."""


@runtime_checkable
class Quantiser(Protocol):
    """A `Loader` that has this too may get codes. Its workers must load in lockstep, or not be sharded."""

    kernel: str
    """Names the release and the hardware, and so what `quantise` gives."""

    def quantise(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The codes and the scale that a layer with these weights would get. It touches no layer."""


def candidate(fit: Fit, live: Mapping[str, torch.Tensor], quantiser: Quantiser) -> Coding | None:
    """Every layer that looks as if a coding would fit it. Only a proof can tell."""
    copies = fit.trace.copies_by_parameter()
    uses = Counter(name for own in copies.values() for name in {copy.name for copy in own})
    tied = {name for spec in fit.specs if spec.tied_to for name in (spec.name, spec.tied_to)}
    shared = {name for name, count in uses.items() if count > 1} | tied | fit.trace.transformed
    found: dict[torch.dtype, list[CodedLayer]] = defaultdict(list)
    for parameter, own in copies.items():
        created, own = fit.trace.layout[parameter], sorted(own, key=lambda copy: copy.destination.offset)
        if parameter in fit.trace.rewritten or not shared.isdisjoint(copy.name for copy in own):
            continue
        if _holds_codes(created, live.get(parameter), live.get(parameter + SCALE)) and _tiles(own, created):
            found[created.dtype].append(CodedLayer(parameter, tuple(Piece(each.name, *each.source) for each in own)))
    for dtype, layers in found.items():
        kernel = f"{quantiser.kernel}, model {zlib.crc32(repr(layers).encode()):08x}"
        return Coding(kernel, "torch.float16" if dtype == torch.float16 else "torch.bfloat16", False, tuple(layers))
    return None


def routes_of_coding(coding: Coding, live: Mapping[str, torch.Tensor]) -> list[list[Route]]:
    """For each layer, the routes of its codes and that of its scale."""
    entries, scales = coding.layout()
    routes = []
    for number, (layer, own) in enumerate(zip(coding.layers, entries, strict=True)):
        sizes = [piece.size for piece in layer.pieces]
        parts = live[layer.name].data.as_strided((sum(sizes),), (1,)).view(torch.uint8).split(sizes)
        scale = Route(scales.name, number, (1,), live[layer.name + SCALE].data.view(1))
        routes.append([*(Route.whole(entry.name, part) for entry, part in zip(own, parts, strict=True)), scale])
    return routes


def coded(
    tensors: Named, coding: Coding, quantiser: Quantiser, device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    """The coding's entries, as a trainer would make them of `tensors`."""
    coder = Coder([coding], Device(device))
    made = coder.code(tensors, lambda _, peaks: tabulate(quantiser.quantise, coding, peaks, device))
    return ((name, tensor.to(device)) for name, tensor in made if name in coder.entries)


def _holds_codes(created: torch.Tensor, held: torch.Tensor | None, scale: torch.Tensor | None) -> bool:
    """vLLM keeps a transposed view of the codes, and Intel's builds the codes themselves."""
    if held is None or scale is None or created.dtype not in (torch.bfloat16, torch.float16):
        return False
    if not (created.ndim == held.ndim == 2 and held.element_size() == 1 and held.is_floating_point()):
        return False
    in_order = any(each.shape == created.shape and each.is_contiguous() for each in (held.data, held.data.T))
    return in_order and created.is_contiguous() and (scale.dtype, scale.numel()) == (torch.float32, 1)


def _tiles(copies: Sequence[Copy], created: torch.Tensor) -> bool:
    at = 0
    for copy in copies:
        part = copy.destination.within(created)
        if copy.destination.offset != at or not (part.numel() and part.is_contiguous()):
            return False
        at += part.numel()
    return at == created.numel()
