"""A vLLM worker's stacked LoRA weights, as something that a receiver writes an adapter into."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from vllm.lora.utils import parse_fine_tuned_lora_name

from crosscard.errors import MismatchError, UsageError
from crosscard.integrations.vllm import adapter
from crosscard.integrations.vllm.adapter.layout import Layout, Place, places_in
from crosscard.integrations.vllm.adapter.probe import ProbeSlot
from crosscard.integrations.vllm.adapter.slot import Slot
from crosscard.model.target import ModelTarget
from crosscard.policy.adapter import A, AdapterRoom, AdapterTarget, B, NotAdapted, Probe, Probed, Shapes, kind_of
from crosscard.policy.reading import Reading, digest
from crosscard.sync.format.manifest import TensorSpec, some
from crosscard.sync.format.route import Route
from crosscard.sync.receiver.target import Split


class _LaidOut(NamedTuple):
    shapes: Shapes
    layout: Layout
    silent: list[str]
    """The layers that text does not pass through."""


class VLLMAdapterTarget(AdapterTarget):
    """Writes into the slot of the synced adapter. Tensors of the model under it go to `base`, in the same version."""

    def __init__(self, loras: Any, config: Any, base: ModelTarget) -> None:
        self.device = base.device
        self.base_discarded = False
        self.mends_base = False
        """Whether the accepted manifest has tensors of the base."""
        self._loras, self._base, self._config, self._slot = loras, base, config.lora_config, Slot(loras)
        self._has_every_layer = config.parallel_config.pipeline_parallel_size == 1
        self._laid_out = self._accepted = self._written = _LaidOut({}, Layout(), [])
        self._probe: ProbeSlot | None = None

    @property
    def room(self) -> AdapterRoom:
        return AdapterRoom(adapter.NAME, str(self._config.lora_dtype), self._slot.in_use)

    @property
    def base_is_lost(self) -> bool:
        return self.base_discarded or self._base.torn

    def accept(self, manifest: Sequence[TensorSpec]) -> dict[str, torch.dtype]:
        of_base = [spec for spec in manifest if not spec.name.endswith((A, B))]
        self.mends_base = bool(of_base)
        self._check_writable()
        self._accepted = self._lay_out({spec.name: spec.shape for spec in manifest if spec.name.endswith((A, B))})
        dtypes = self._base.accept(of_base, whole=self.base_is_lost) if of_base else {}
        return dtypes | {place.name: place.stack.dtype for place in self._accepted.layout.places}

    def check(self) -> None:
        self._check_writable()
        if self.mends_base:
            self._base.check()
        self._slot.activate()

    def open(self) -> Sequence[Route] | None:
        self.torn, self._written = True, self._accepted
        of_base = self._base.open() if self.mends_base else ()
        own = self._slot.open(self._accepted.layout)
        return own if not self.mends_base else None if of_base is None else [*of_base, *own]

    def split(self) -> Split | None:
        """A base that is sent once is not worth asking for as codes, so one that has a coding is loaded."""
        split = self._base.split()
        return Split([*split.routes, *self._slot.contents()], split.groups) if split and not split.coding else None

    def load_groups(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._base.load_groups(tensors)

    def least(self, value: int) -> int:
        return self._base.least(value)

    def load(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        own = {}

        def of_base() -> Iterator[tuple[str, torch.Tensor]]:
            for name, tensor in tensors:
                if name.endswith((A, B)):
                    own[name] = tensor
                else:
                    yield name, tensor

        self._base.load(of_base())
        with torch.inference_mode():
            for route in self._slot.contents():
                route.destination.copy_(
                    own[route.name].as_strided(route.destination.shape, route.strides, route.offset)
                )

    def verified(self) -> None:
        self.torn = False
        if self.mends_base:
            self._base.torn = self.base_discarded = False

    def probe(self, probe: Probe) -> Probed:
        if self._probe and not (probe.shapes and self._probe.id == adapter.probe_id(probe.number)):
            self._probe.close()
            self._probe = None
        if not probe.shapes:
            return Probed()
        try:
            _, layout, silent = self._lay_out(probe.shapes)
        except NotAdapted as obstacle:
            return Probed(str(obstacle))
        if len(self._slot.manager._active_adapters.pinned_items) >= self._config.max_loras:
            raise UsageError("vLLM has no slot for the adapter, as all are pinned. Raise --max-loras.")
        self._probe = self._probe or ProbeSlot(self._loras, probe.number, layout)
        self._probe.hold(probe)
        return Probed(silent=silent)

    def read_back(self) -> list[Reading]:
        return [
            Reading(
                route.name,
                str((held := route.destination).dtype),
                tuple(held.shape),
                route.strides,
                route.offset,
                digest(held, held.dtype),
                self._written.shapes[route.name],
            )
            for route in self._slot.contents()
        ]

    def forget(self) -> None:
        self._slot.erase()
        self._slot.forget()
        self.torn = self.base_discarded = False

    def lose_weights(self) -> None:
        """The server has given up the memory of the base, and of the slots with it."""
        self._slot.forget()
        self.base_discarded = True

    def _check_writable(self) -> None:
        self._base.check_awake()
        if self.base_is_lost and not self.mends_base:
            state = "were discarded when it slept" if self.base_discarded else "hold part of a version"
            raise UsageError(f"The server's base weights {state}. Sync again, which sends them too.")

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

    def _lay_out(self, shapes: Shapes) -> _LaidOut:
        if shapes == self._laid_out.shapes:
            return self._laid_out
        manager, layers = self._slot.manager, self._layers(shapes)
        modules = {name: each for name, each in manager.modules.items() if "MoE" not in type(each).__name__}
        packed = {name: parts for name, parts in manager.packed_modules.items() if name in modules}
        known = modules.keys() | {part for parts in packed.values() for part in parts}
        served = {layer: next(filter(known.__contains__, self._server_names(layer)), None) for layer in layers}
        if self._has_every_layer and (homeless := [layer for layer in layers if served[layer] is None]):
            if {kind_of(each) for each in homeless} & {kind_of(each) for each in layers if served[each]}:
                raise MismatchError(
                    f"The server takes no adapter for {some(homeless)}. Check that it has those layers.",
                    finding="sync-name-mismatch",
                )
            raise NotAdapted(
                f"The server takes no adapter for {some(homeless)}. Leave those out of PEFT's target_modules. Look "
                "also at --lora-target-modules, and for a tower at --enable-tower-connector-lora. On vLLM 0.36, an "
                "embedding or lm_head needs --enable-lora-embedding-modules."
            )
        sent = {name: layer for layer, name in served.items() if name is not None}
        pairs = {name: (shapes[layer + A], shapes[layer + B]) for name, layer in sent.items()}
        towers = tuple(f"{tower}." for tower in self._base.parts.towers)
        silent = [layer for name, layer in sent.items() if f"{name}.".startswith(towers)]
        self._laid_out = _LaidOut(shapes, Layout(list(self._places(modules, packed, sent, shapes)), pairs), silent)
        return self._laid_out

    def _places(
        self, modules: Mapping[str, Any], packed: Mapping[str, list[str]], sent: Mapping[str, str], shapes: Shapes
    ) -> Iterator[Place]:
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
        """What the server may call `layer`: as it would in an adapter's file, under each way to name its weight."""
        mapper = getattr(self._slot.manager.model, "hf_to_vllm_mapper", None)
        # Without the rules that fuse layers. vLLM 0.26 has the second name, and 0.21 no such rules.
        if unfused := getattr(mapper, "get_rename_mapper", None) or getattr(mapper, "get_unstacked_mapper", None):
            mapper = unfused()
        for naming in self._base.parts.namings():
            name = naming(f"{layer}.weight").removesuffix(".weight")
            with suppress(ValueError):  # its rules drop the layer
                yield parse_fine_tuned_lora_name(f"{name}.lora_A.weight", mapper)[0]
            yield name

    @staticmethod
    def _check_width(module: Any, layer: str, shapes: Shapes) -> None:
        """A shard would take its part of a wider tensor, and miss nothing."""
        inputs, is_linear = shapes[layer + A][1], isinstance(module.lora_a_stacked, tuple)
        if is_linear and inputs != (expected := module.base_layer.input_size):
            raise MismatchError(
                f"The adapter of {layer!r} takes {inputs} inputs, and the server's layer {expected}. "
                "Check that both sides hold the same model.",
                finding="sync-shape-mismatch",
            )
