"""A vLLM worker's stacked LoRA weights, as something that a receiver writes an adapter into."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from vllm.lora.utils import parse_fine_tuned_lora_name

from crosscard.errors import MismatchError, UsageError
from crosscard.integrations.vllm import adapter
from crosscard.integrations.vllm.adapter.layout import Place, Shapes, places_in
from crosscard.integrations.vllm.adapter.slot import Slot
from crosscard.serving.adapter import A, AdapterRoom, AdapterTarget, B
from crosscard.serving.readback import Reading, digest
from crosscard.serving.target import ModelTarget
from crosscard.sync.format.manifest import TensorSpec, some
from crosscard.sync.format.route import Route


class VLLMAdapterTarget(AdapterTarget):
    """Writes into the slot of the synced adapter. `base` is the target of the model under it."""

    def __init__(self, loras: Any, config: Any, base: ModelTarget) -> None:
        self.device = base.device
        self.base_discarded = False
        self._base, self._config, self._slot = base, config.lora_config, Slot(loras)
        self._has_every_layer = config.parallel_config.pipeline_parallel_size == 1
        self._places: list[Place] = []
        self._accepted: Shapes = {}
        self._written: Shapes = {}

    @property
    def room(self) -> AdapterRoom:
        return AdapterRoom(adapter.NAME, str(self._config.lora_dtype), self._slot.in_use, self.base_is_merged)

    def accept(self, manifest: Sequence[TensorSpec]) -> dict[str, torch.dtype]:
        self._check_writable()
        shapes = {spec.name: spec.shape for spec in manifest}
        self._places = list(self._lay_out(self._layers(shapes), shapes))
        self._accepted = shapes
        return {place.name: place.stack.dtype for place in self._places}

    def check(self) -> None:
        self._check_writable()
        self._slot.activate()

    def open(self) -> Sequence[Route]:
        self.torn, self._written = True, self._accepted
        return self._slot.open(self._places)

    def read_back(self) -> list[Reading]:
        return [
            Reading(
                route.name,
                str((held := route.destination).dtype),
                tuple(held.shape),
                route.strides,
                route.offset,
                digest(held, held.dtype),
                self._written[route.name],
            )
            for route in self._slot.contents()
        ]

    def forget(self) -> None:
        self._slot.forget()
        self.torn = self.base_discarded = False

    def lose_weights(self) -> None:
        """The server has given up the memory of the base, and of the slots with it."""
        self._slot.forget()
        self.base_discarded = True

    def _check_writable(self) -> None:
        if "weights" in self._base.asleep:
            raise UsageError(f"The server's weights are asleep. {self._base.wake_advice}, then sync.")
        if self.base_discarded or self._base.torn:
            state = "were discarded when it slept" if self.base_discarded else "hold part of a version"
            raise UsageError(
                f"The server's base weights {state}, and an adapter does not bring them back. Send the base model "
                "first, or pass lora='merge', or restart the server."
            )

    def _layers(self, shapes: Shapes) -> list[str]:
        """The adapted layers, by the trainer's names."""
        layers = [name.removesuffix(A) for name in shapes if name.endswith(A)]
        ranks = {
            layer: a[0]
            for layer in layers
            if len(a := shapes[layer + A]) == 2 == len(b := shapes.get(layer + B, ())) and a[0] == b[1] > 0
        }
        if odd := [name for name in shapes if name.removesuffix(A).removesuffix(B) not in ranks or name in ranks]:
            raise MismatchError(f"{some(odd)} is no half of a LoRA pair. Send the PEFT model itself.")
        if high := [layer for layer in layers if ranks[layer] > self._config.max_lora_rank]:
            raise MismatchError(
                f"The adapter has rank {max(ranks.values())} in {some(high)}, and the server's --max-lora-rank is "
                f"{self._config.max_lora_rank}. Raise that, or pass lora='merge'."
            )
        return layers

    def _lay_out(self, layers: list[str], shapes: Shapes) -> Iterator[Place]:
        manager = self._slot.manager
        modules = {name: each for name, each in manager.modules.items() if "MoE" not in type(each).__name__}
        packed = {name: parts for name, parts in manager.packed_modules.items() if name in modules}
        known = modules.keys() | {part for parts in packed.values() for part in parts}
        served = {layer: next(filter(known.__contains__, self._server_names(layer)), None) for layer in layers}
        if self._has_every_layer and (homeless := [layer for layer in layers if served[layer] is None]):
            raise MismatchError(
                f"The server takes no adapter for {some(homeless)}. Leave those out of PEFT's target_modules, or pass "
                "lora='merge'. Look also at --lora-target-modules, and for a tower at --enable-tower-connector-lora. "
                "On vLLM 0.36, an embedding or lm_head needs --enable-lora-embedding-modules."
            )
        sent = {name: layer for layer, name in served.items() if name is not None}
        for name, module in modules.items():
            if name in sent:
                self._check_width(module, sent[name], shapes)
                yield from places_in(module, sent[name] + A, sent[name] + B, shapes)
            elif any(parts := [sent.get(part) for part in packed.get(name, ())]):
                for part in filter(None, parts):
                    self._check_width(module, part, shapes)
                a, b = ([part and part + half for part in parts] for half in (A, B))
                yield from places_in(module, a, b, shapes)

    def _server_names(self, layer: str) -> Iterator[str]:
        """What the server may call `layer`: as it would in an adapter's file, or within its language model."""
        mapper = getattr(self._slot.manager.model, "hf_to_vllm_mapper", None)
        # Without the rules that fuse layers. vLLM 0.26 has the second name, and 0.21 no such rules.
        if unfused := getattr(mapper, "get_rename_mapper", None) or getattr(mapper, "get_unstacked_mapper", None):
            mapper = unfused()
        with suppress(ValueError):  # its rules drop the layer
            yield parse_fine_tuned_lora_name(f"{layer}.lora_A.weight", mapper)[0]
        yield self._base.parts.language + layer

    @staticmethod
    def _check_width(module: Any, layer: str, shapes: Shapes) -> None:
        """A shard would take its part of a wider tensor, and miss nothing."""
        inputs, is_linear = shapes[layer + A][1], isinstance(module.lora_a_stacked, tuple)
        if is_linear and inputs != (expected := module.base_layer.input_size):
            raise MismatchError(
                f"The adapter of {layer!r} takes {inputs} inputs, and the server's layer {expected}. "
                "Check that both sides hold the same model."
            )
