"""Turns a version's tensors into the codes and scales that receivers have asked for. See `format/coding.py`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from crosscard.sync.codec.with_codes import LookUp, WithCodes
from crosscard.sync.device import Device
from crosscard.sync.format import finite
from crosscard.sync.format.coding import TABLE, Coding, Piece
from crosscard.sync.format.manifest import parse_dtype

_MAGNITUDE = 0x7FFF

Named = Iterable[tuple[str, torch.Tensor]]
Quantise = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
"""A server's codes and scale for a matrix of 16-bit values."""
Tables = tuple[NDArray[np.uint8], NDArray[np.float32]]
"""A row of codes and a scale, for each of some peaks."""
Ask = Callable[[Coding, list[int]], Tables]


def tabulate(quantise: Quantise, coding: Coding, peaks: Sequence[int], device: torch.device) -> Tables:
    """The receiver's half: quantise all the values that a layer with each of these peaks could hold."""
    words = torch.arange(TABLE, dtype=torch.int32, device=device).view(256, 256)
    dtype, magnitudes, words = parse_dtype(coding.dtype), words & _MAGNITUDE, words.to(torch.int16)
    codes, scales = zip(*(quantise((words * (magnitudes <= peak)).view(dtype)) for peak in peaks), strict=True)
    rows = torch.stack([each.view(torch.uint8).flatten() for each in codes])
    return rows.cpu().numpy(), torch.cat([each.flatten() for each in scales]).cpu().numpy()


class _Table(NamedTuple):
    codes: torch.Tensor
    scale: float


@dataclass(eq=False)
class _Layer:
    coding: Coding
    dtype: torch.dtype
    pieces: dict[str, Piece]
    """By their entries."""
    names: frozenset[str]
    spans: tuple[Piece | str, ...]
    """What its peak is taken over: pieces, or whole tensors by name."""
    peak: int = -1


class _Held(NamedTuple):
    """It lasts until a tensor or a peak moves."""

    places: object
    peaks: list[int]
    look_ups: dict[str, LookUp]
    scales: dict[str, torch.Tensor]


class Coder:
    """It keeps the tables of the last version, as a peak seldom moves."""

    def __init__(self, codings: Sequence[Coding], device: Device) -> None:
        self._device = device
        self._scales: dict[str, list[_Layer]] = {}
        self._fed: dict[str, list[_Layer]] = defaultdict(list)
        for coding in codings:
            entries, scales = coding.layout()
            self._scales[scales.name] = []
            for own, wanted in zip(entries, coding.layers, strict=True):
                pieces = {entry.name: piece for entry, piece in zip(own, wanted.pieces, strict=True)}
                names = frozenset(piece.name for piece in wanted.pieces)
                spans = wanted.pieces if coding.by_shard else tuple(names)
                layer = _Layer(coding, parse_dtype(coding.dtype), pieces, names, spans)
                self._scales[scales.name].append(layer)
                for source in names:
                    self._fed[source].append(layer)
        self._layers = [layer for layers in self._scales.values() for layer in layers]
        self._tables: dict[tuple[Coding, int], _Table] = {}
        self._held: _Held | None = None
        self.sources = self._fed.keys()
        self.entries = {*self._scales, *(entry for layer in self._layers for entry in layer.pieces)}

    def forget(self, coding: Coding) -> None:
        self._tables = {key: table for key, table in self._tables.items() if key[0] != coding}
        self._held = None

    def code_held(self, tensors: Mapping[str, torch.Tensor], places: object, ask: Ask) -> tuple[WithCodes, object]:
        """For `Encoder.encode_resident`. All the peaks are found with one wait for the card."""
        self._find_tables(self._layers, tensors, ask)
        held, peaks = self._held, [layer.peak for layer in self._layers]
        if held is None or held.places is not places or held.peaks != peaks:
            look_ups = {entry: each for layer in self._layers for entry, each in self._look_ups(layer)}
            held = self._held = _Held(places, peaks, look_ups, self._finish())
        return WithCodes({**tensors, **held.scales}, held.look_ups), held

    def code(self, tensors: Named, ask: Ask) -> Iterator[tuple[str, torch.Tensor]]:
        """`tensors`, each followed by the layers that it completes, and then the scales."""
        waiting: dict[str, torch.Tensor] = {}
        done: set[_Layer] = set()
        for name, tensor in tensors:
            yield name, tensor
            if name in self._fed:
                waiting[name] = tensor
                if ready := [layer for layer in self._fed[name] if waiting.keys() >= layer.names]:
                    self._find_tables(ready, waiting, ask)
                for layer in ready:
                    yield from ((entry, each.codes(waiting[each.piece.name])) for entry, each in self._look_ups(layer))
                done.update(ready)
                waiting = {key: each for key, each in waiting.items() if not done.issuperset(self._fed[key])}
                if name in waiting:  # a stream's tensor may be gone once the next is asked for
                    waiting[name] = tensor.detach().clone()
            del tensor  # the stream may need this memory for its next tensor
        if len(done) == len(self._layers):
            yield from self._finish().items()

    def _look_ups(self, layer: _Layer) -> list[tuple[str, LookUp]]:
        table = self._tables[layer.coding, layer.peak].codes
        return [(entry, LookUp(piece, layer.dtype, table)) for entry, piece in layer.pieces.items()]

    def _finish(self) -> dict[str, torch.Tensor]:
        """Once every peak is known: drop the other tables, and give the scales."""
        self._tables = {(each.coding, each.peak): self._tables[each.coding, each.peak] for each in self._layers}
        return {
            name: self._device.table(np.array([self._tables[each.coding, each.peak].scale for each in own], np.float32))
            for name, own in self._scales.items()
        }

    def _find_tables(self, layers: Sequence[_Layer], tensors: Mapping[str, torch.Tensor], ask: Ask) -> None:
        spans = list({span: None for layer in layers for span in layer.spans})
        with torch.no_grad():
            parts = [tensors[span] if isinstance(span, str) else span.of(tensors[span.name]) for span in spans]
            norms = torch.stack([each.to(self._device.where) for each in torch._foreach_norm(parts, torch.inf)])
        # Rounding keeps the order, and the words of positive floats have that order too.
        words = {
            dtype: dict(zip(spans, norms.to(dtype).view(torch.int16).tolist(), strict=True))
            for dtype in {layer.dtype for layer in layers}
        }
        lacking: dict[Coding, set[int]] = defaultdict(set)
        for layer in layers:
            own, infinity = words[layer.dtype], finite.exponent_bits(layer.dtype) & _MAGNITUDE
            layer.peak = max(own[span] & _MAGNITUDE for span in layer.spans)
            if layer.peak >= infinity:
                bad = (span for span in layer.spans if own[span] & _MAGNITUDE >= infinity)
                raise finite.not_finite(sorted(span if isinstance(span, str) else span.name for span in bad))
            if (layer.coding, layer.peak) not in self._tables:
                lacking[layer.coding].add(layer.peak)
        for coding, peaks in lacking.items():
            codes, scales = ask(coding, list(peaks))
            for peak, row, scale in zip(peaks, codes, scales.tolist(), strict=True):
                self._tables[coding, peak] = _Table(self._device.table(row.copy()), scale)
