"""Turns a version's tensors into the codes and scales that receivers have asked for. See `format/coding.py`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from crosscard.sync.codec import passes
from crosscard.sync.codec.tensor_bytes import FLOATS
from crosscard.sync.device import Device
from crosscard.sync.flat import UNWRAPPED
from crosscard.sync.format import finite
from crosscard.sync.format.coding import TABLE, Coding, Piece
from crosscard.sync.format.manifest import parse_dtype

_STEP = 1 << 22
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
    entry: str
    size: int
    pieces: tuple[Piece, ...]
    names: frozenset[str]
    spans: tuple[Piece | str, ...]
    """What its peak is taken over: pieces, or whole tensors by name."""
    peak: int = -1


class Coder:
    """It keeps the tables of the last version, as a peak seldom moves."""

    def __init__(self, codings: Sequence[Coding], device: Device) -> None:
        self._device = device
        self._scales: dict[str, list[_Layer]] = {}
        self._fed: dict[str, list[_Layer]] = defaultdict(list)
        for coding in codings:
            *entries, scales = coding.entries()
            self._scales[scales.name] = []
            for (name, _, (size,), _), wanted in zip(entries, coding.layers, strict=True):
                pieces, names = wanted.pieces, frozenset(piece.name for piece in wanted.pieces)
                spans = pieces if coding.by_shard else tuple(names)
                layer = _Layer(coding, parse_dtype(coding.dtype), name, size, pieces, names, spans)
                self._scales[scales.name].append(layer)
                for source in names:
                    self._fed[source].append(layer)
        self._layers = [layer for layers in self._scales.values() for layer in layers]
        self._tables: dict[tuple[Coding, int], _Table] = {}
        self.sources = self._fed.keys()
        self.entries = {*self._scales, *(layer.entry for layer in self._layers)}

    def forget(self, coding: Coding) -> None:
        self._tables = {key: table for key, table in self._tables.items() if key[0] != coding}

    def code(
        self, tensors: Named, ask: Ask, held: Mapping[str, torch.Tensor] | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """`tensors`, each followed by the layers that it completes, and then the scales.

        Tensors that are `held` stay put, so their peaks are found with one wait for the card, and none is copied.
        """
        if held:
            self._find_tables(self._layers, held, ask)
        waiting: dict[str, torch.Tensor] = {}
        done: set[_Layer] = set()
        for name, tensor in tensors:
            yield name, tensor
            if name in self._fed:
                waiting[name] = tensor
                ready = [layer for layer in self._fed[name] if waiting.keys() >= layer.names]
                if ready and not held:
                    self._find_tables(ready, waiting, ask)
                yield from ((layer.entry, self._codes(layer, waiting)) for layer in ready)
                done.update(ready)
                waiting = {key: each for key, each in waiting.items() if not done.issuperset(self._fed[key])}
                if name in waiting and not held:  # a stream's tensor may be gone once the next is asked for
                    waiting[name] = tensor.detach().clone()
            del tensor  # the stream may need this memory for its next tensor
        if len(done) == len(self._layers):
            self._tables = {(each.coding, each.peak): self._tables[each.coding, each.peak] for each in self._layers}
            for name, layers in self._scales.items():
                scales = np.array([self._tables[each.coding, each.peak].scale for each in layers], np.float32)
                yield name, torch.from_numpy(scales)

    def _find_tables(self, layers: Sequence[_Layer], tensors: Mapping[str, torch.Tensor], ask: Ask) -> None:
        spans = list({span: None for layer in layers for span in layer.spans})
        with torch.no_grad():
            parts = [tensors[span] if isinstance(span, str) else _view(tensors[span.name], span) for span in spans]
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

    def _codes(self, layer: _Layer, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        out, table, at = self._device.empty(layer.size), self._tables[layer.coding, layer.peak].codes, 0
        for piece in layer.pieces:
            values = _view(tensors[piece.name], piece).to(self._device.where).contiguous()
            size = values.numel()
            self._look_up(values, layer.dtype, table, out if size == layer.size else out[at : at + size])
            at += size
        return out

    def _look_up(self, values: torch.Tensor, to: torch.dtype, table: torch.Tensor, out: torch.Tensor) -> None:
        usual = type(values) in UNWRAPPED and values.dtype in FLOATS
        aligned = usual and not (values.data_ptr() | out.data_ptr() | values.numel()) % 16
        if aligned and self._device.is_card and passes("look_up_agrees", self._device.where, values.dtype, to):
            from crosscard.sync.codec.triton.look_up import look_up

            look_up(values, to, table, out)
            return
        for some, codes in zip(values.detach().view(-1).split(_STEP), out.split(_STEP), strict=True):
            torch.index_select(table, 0, some.to(to).view(torch.int16).int() & 0xFFFF, out=codes)


def _view(tensor: torch.Tensor, piece: Piece) -> torch.Tensor:
    if piece.shape == tensor.shape and piece.strides == tensor.stride() and tensor.is_contiguous():
        return tensor
    whole = tensor.detach().contiguous()
    return whole.as_strided(piece.shape, piece.strides, whole.storage_offset() + piece.offset)
