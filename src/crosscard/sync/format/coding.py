"""Codings: a receiver that quantises layers itself asks for their 8-bit codes, which deltas can patch.

A layer has one scale, which follows from its *peak*, its largest magnitude. Given the peak, each code depends on one
16-bit value. So the receiver's own kernel makes a table of all 65,536, and the sender only looks values up.
"""

import hashlib
import math
from collections.abc import Mapping
from itertools import chain
from typing import Annotated, Literal

import msgspec
import torch

from crosscard.errors import ProtocolError
from crosscard.sync.format.manifest import MAX_DIMS, MAX_TENSORS, TensorSpec, check_cast, parse_dtype

TABLE = 1 << 16
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Dims = Annotated[tuple[_Count, ...], msgspec.Meta(max_length=MAX_DIMS)]


class Piece(msgspec.Struct, frozen=True, array_like=True):
    """`tensor.contiguous().as_strided(shape, strides, offset)` of the sender's tensor `name`."""

    name: str
    shape: _Dims
    strides: _Dims
    offset: _Count

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """It is a view, if `tensor` is contiguous."""
        if self.shape == tensor.shape and self.strides == tensor.stride() and tensor.is_contiguous():
            return tensor
        whole = tensor.detach().contiguous()
        return whole.as_strided(self.shape, self.strides, whole.storage_offset() + self.offset)


class CodedLayer(msgspec.Struct, frozen=True, array_like=True):
    """Its codes are those of its pieces, one after another."""

    name: str
    pieces: Annotated[tuple[Piece, ...], msgspec.Meta(min_length=1, max_length=64)]


class Coding(msgspec.Struct, frozen=True, cache_hash=True):
    """Receivers with equal codings share their entries of the image."""

    kernel: str
    """Equal where the tables would be."""
    dtype: Literal["torch.bfloat16", "torch.float16"]
    """What values are cast to first."""
    by_shard: bool
    """A peak is that of the pieces alone, and not of the whole tensors that they are from."""
    layers: Annotated[tuple[CodedLayer, ...], msgspec.Meta(min_length=1, max_length=MAX_TENSORS)]

    def sources(self) -> set[str]:
        return {piece.name for layer in self.layers for piece in layer.pieces}

    def entries(self) -> list[TensorSpec]:
        codes, scales = self.layout()
        return [*chain(*codes), scales]

    def layout(self) -> tuple[list[list[TensorSpec]], TensorSpec]:
        """For each layer, an entry for the codes of each piece. And one for all the scales."""
        tag = f"(codes {hashlib.sha256(msgspec.msgpack.encode(self)).hexdigest()[:12]})"
        codes = [
            [TensorSpec(f"{layer.name}[{n}] {tag}", torch.uint8, (piece.size,)) for n, piece in enumerate(layer.pieces)]
            for layer in self.layers
        ]
        return codes, TensorSpec(f"scales {tag}", torch.float32, (len(codes),))

    def check(self, specs: Mapping[str, TensorSpec]) -> None:
        """It comes from a peer, and says what the sender is to read."""
        for piece in (piece for layer in self.layers for piece in layer.pieces):
            spec = specs.get(piece.name)
            last = piece.offset + sum((n - 1) * step for n, step in zip(piece.shape, piece.strides, strict=False))
            size = 0 if spec is None or spec.tied_to else math.prod(spec.shape)
            if spec is None or len(piece.shape) != len(piece.strides) or not (0 < piece.size <= size and last < size):
                raise ProtocolError(f"A receiver asked for the codes of {piece!r:.300}, which the manifest lacks.")
            check_cast(piece.name, spec.dtype, parse_dtype(self.dtype))
