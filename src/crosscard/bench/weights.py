"""Weights shaped like a decoder, which any process can change and check without a second copy."""

import math
from collections.abc import Iterator

import numpy as np
import torch

_LAYERS = 28
_FULL_BYTES = 3_087_428_608
_POOL = 8_388_617  # a prime, so that no two tensors or blocks repeat each other

Group = dict[str, tuple[int, ...]]


def decoder_shapes(nbytes: float) -> list[Group]:
    """Qwen2.5-1.5B's 338 tensors, scaled in width to about `nbytes` of bf16, in the groups that a server fuses."""
    scale = round(math.sqrt(nbytes / _FULL_BYTES), 3)
    hidden, keys, inner, vocabulary = (max(1, round(n * scale / 8)) * 8 for n in (1536, 256, 8960, 151936))
    groups: list[Group] = [{"embed_tokens.weight": (vocabulary, hidden)}]
    for layer in range(_LAYERS):
        heads = {"q": hidden, "k": keys, "v": keys}
        parts: list[Group] = [
            {f"{name}_proj.weight": (rows, hidden) for name, rows in heads.items()},
            {f"{name}_proj.bias": (rows,) for name, rows in heads.items()},
            {"o_proj.weight": (hidden, hidden)},
            {"gate_proj.weight": (inner, hidden), "up_proj.weight": (inner, hidden)},
            {"down_proj.weight": (hidden, inner)},
            {"input_layernorm.weight": (hidden,)},
            {"post_attention_layernorm.weight": (hidden,)},
        ]
        groups += [{f"layers.{layer}.{name}": shape for name, shape in part.items()} for part in parts]
    return [*groups, {"norm.weight": (hidden,)}]


class Weights:
    """Version 0 is a fixed random pattern; each later version flips the last bit of the same share of its values."""

    def __init__(self, nbytes: float, device: torch.device, fused: bool) -> None:
        self.device = device
        self.tensors: dict[str, torch.Tensor] = {}
        for group in decoder_shapes(nbytes):
            rows, rest = [shape[0] for shape in group.values()], next(iter(group.values()))[1:]
            if fused:
                parts = list(torch.empty(sum(rows), *rest, dtype=torch.bfloat16, device=device).split(rows))
            else:
                parts = [torch.empty(n, *rest, dtype=torch.bfloat16, device=device) for n in rows]
            self.tensors.update(zip(group, parts, strict=True))
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors.values())
        random = np.random.default_rng(0)
        values = torch.from_numpy(random.standard_normal(_POOL, dtype=np.float32) * 0.02).bfloat16()
        self._chances = random.random(_POOL, dtype=np.float32)
        self._versions = [values.view(torch.int16).to(device)] * 2

    def choose_share(self, share: float) -> None:
        flips = torch.from_numpy((self._chances < share).astype(np.int16)).to(self.device)
        self._versions[1] = self._versions[0] ^ flips

    def become(self, version: int) -> None:
        for held, expected in self._pieces(version):
            held.copy_(expected)

    def clear(self) -> None:
        for tensor in self.tensors.values():
            tensor.zero_()

    def equal(self, version: int) -> bool:
        return all(torch.equal(held, expected) for held, expected in self._pieces(version))

    def _pieces(self, version: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        at = 0
        for tensor in self.tensors.values():
            rest = tensor.view(torch.int16).view(-1)
            while len(rest):
                size = min(len(rest), _POOL - at)
                yield rest[:size], self._versions[version % 2][at : at + size]
                rest, at = rest[size:], (at + size) % _POOL
