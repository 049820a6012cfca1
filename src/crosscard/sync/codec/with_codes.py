"""Codes that have yet to be made. A card's encoder looks them up as it compares, and never stores them."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import NamedTuple

import torch

from crosscard.sync.codec.tensor_bytes import FLOATS
from crosscard.sync.flat import UNWRAPPED
from crosscard.sync.format.coding import Piece

_STEP = 1 << 22


class LookUp(NamedTuple):
    """The codes of a piece are what `table` has for the words of its values, once those are cast `to` a dtype."""

    piece: Piece
    to: torch.dtype
    table: torch.Tensor

    def codes(self, tensor: torch.Tensor) -> torch.Tensor:
        from crosscard.sync.codec import passes

        where = self.table.device
        values = self.piece.of(tensor).to(where).contiguous()
        out = torch.empty(values.numel(), dtype=torch.uint8, device=where)
        usual = type(values) in UNWRAPPED and values.dtype in FLOATS and not (values.data_ptr() | len(out)) % 16
        if usual and not out.is_cpu and passes("look_up_agrees", where, self.to, values.dtype):
            from crosscard.sync.codec.triton.look_up import look_up

            look_up(values, self.to, self.table, out)
            return out
        for some, codes in zip(values.detach().view(-1).split(_STEP), out.split(_STEP), strict=True):
            torch.index_select(self.table, 0, some.to(self.to).view(torch.int16).int() & 0xFFFF, out=codes)
        return out


class WithCodes(Mapping[str, torch.Tensor]):
    """Tensors that stay put, and entries of their codes, each of which is made when it is asked for."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], look_ups: Mapping[str, LookUp]) -> None:
        self._tensors, self.look_ups = tensors, look_ups

    def __getitem__(self, name: str) -> torch.Tensor:
        look_up = self.look_ups.get(name)
        return look_up.codes(self._tensors[look_up.piece.name]) if look_up else self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return chain(self._tensors, self.look_ups)

    def __len__(self) -> int:
        return len(self._tensors) + len(self.look_ups)
