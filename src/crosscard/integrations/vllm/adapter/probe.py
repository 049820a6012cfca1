"""A large adapter, beside the synced one and written by the same means, for a trainer to see whether it acts."""

import zlib
from typing import Any

import torch

from crosscard.integrations.vllm import adapter
from crosscard.integrations.vllm.adapter.layout import Layout, Place
from crosscard.policy.adapter import A, B, Probe


class ProbeSlot:
    """It holds values only during its own steps, as some kernels give a request with no adapter the last slot's."""

    def __init__(self, loras: Any, number: int, layout: Layout) -> None:
        self._loras, self._manager, self.layout = loras, loras._adapter_manager, layout
        self.id = adapter.probe_id(number)
        self.others: dict[int, Any] = self._manager.list_adapters()
        """The host copies of the other adapters. The probe may evict one, whose file may have gone."""
        self.others.pop(adapter.ID, None)
        self._values: list[tuple[Place, torch.Tensor]] = []
        self._written = self._waits = False
        vars(self._manager)[adapter.PROBE] = self

    def hold(self, probe: Probe) -> None:
        self._erase()
        self._waits = probe.after_prompt
        made = dict(pair for layer in probe.layers for pair in _matrices(layer, probe))
        self._values = [
            (place, made[place.name].as_strided(place.shape, place.strides, place.offset).to(place.stack, copy=True))
            for place in self.layout.places
            if place.name in made
        ]

    def before_step(self, lora_ids: set[int]) -> None:
        """vLLM has given these adapters their slots."""
        if self.id not in lora_ids:
            self._erase()
            return
        if self._waits:
            self._waits = False
            return
        index, self._written = self._manager.lora_index_to_id.index(self.id), True
        with torch.inference_mode():
            for place, values in self._values:
                place.route(index).destination.copy_(values)

    def close(self) -> None:
        self._erase()
        del vars(self._manager)[adapter.PROBE]
        self._loras.remove_adapter(self.id)
        held = self._manager._registered_adapters
        for lora_id, lora in self.others.items():
            if lora_id not in held and len(held) < self._manager.capacity:
                held[lora_id] = lora

    def _erase(self) -> None:
        if self._written and self.id in self._manager.lora_index_to_id:
            with torch.inference_mode():
                for place, _ in self._values:
                    place.route(self._manager.lora_index_to_id.index(self.id)).destination.zero_()
        self._written = False


def _matrices(layer: str, probe: Probe) -> list[tuple[str, torch.Tensor]]:
    """The same on every worker. Only the last rank is used, which a kernel that cuts the adapter short would lose."""
    a, b = torch.zeros(probe.shapes[layer + A]), torch.zeros(probe.shapes[layer + B])
    generator = torch.Generator().manual_seed(zlib.crc32(layer.encode()))
    a[-1].normal_(std=min(a.shape[1], len(b)) ** -0.5, generator=generator)
    b[:, -1].normal_(generator=generator).mul_(probe.gain)
    return [(layer + A, a), (layer + B, b)]
