"""Weights shaped like a decoder, which any process can change and check without a second copy."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from crosscard.bench.shapes import Group, decoder_shapes

_POOL = 8_388_617  # a prime, so that no two tensors or blocks repeat each other


class Pattern:
    """Version 0 is fixed random values; each later version flips the last bit of the same share of them."""

    def __init__(self, device: torch.device) -> None:
        random = np.random.default_rng(0)
        values = torch.from_numpy(random.standard_normal(_POOL, dtype=np.float32) * 0.02).bfloat16()
        self._chances = random.random(_POOL, dtype=np.float32)
        self._versions = [values.view(torch.int16).to(device)] * 2

    def choose_share(self, share: float) -> None:
        flips = torch.from_numpy((self._chances < share).astype(np.int16)).to(self._versions[0].device)
        self._versions[1] = self._versions[0] ^ flips

    def pieces(
        self, tensors: Iterable[torch.Tensor], version: int, first: int = 0
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each run of the bits of `tensors`, with what it holds in `version`. They start at the `first` value."""
        at = first % _POOL
        for tensor in tensors:
            rest = tensor.view(torch.int16).view(-1)
            while len(rest):
                size = min(len(rest), _POOL - at)
                yield rest[:size], self._versions[version % 2][at : at + size]
                rest, at = rest[size:], (at + size) % _POOL


class Weights:
    """Tensors that follow the pattern. `groups` replaces the shapes that `nbytes` would give."""

    def __init__(self, nbytes: float, device: torch.device, fused: bool, groups: list[Group] | None = None) -> None:
        self.device = device
        self.tensors: dict[str, torch.Tensor] = {}
        for group in groups or decoder_shapes(nbytes):
            rows, rest = [shape[0] for shape in group.values()], next(iter(group.values()))[1:]
            if fused:
                parts = list(torch.empty(sum(rows), *rest, dtype=torch.bfloat16, device=device).split(rows))
            else:
                parts = [torch.empty(n, *rest, dtype=torch.bfloat16, device=device) for n in rows]
            self.tensors.update(zip(group, parts, strict=True))
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors.values())
        self._pattern = Pattern(device)

    def choose_share(self, share: float) -> None:
        self._pattern.choose_share(share)

    def become(self, version: int) -> None:
        for held, expected in self._pattern.pieces(self.tensors.values(), version):
            held.copy_(expected)

    def clear(self) -> None:
        for tensor in self.tensors.values():
            tensor.zero_()

    def equal(self, version: int) -> bool:
        return all(torch.equal(*pair) for pair in self._pattern.pieces(self.tensors.values(), version))
