"""Decides for each tensor between a route and the server's reload, and proves the result."""

import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from msgspec.structs import replace

from crosscard.model.coded import SCALE, Quantiser, candidate, coded, routes_of_coding
from crosscard.model.fit import Fit
from crosscard.model.holdings import holdings, storage_of
from crosscard.model.layers import LayerGroup, Layers
from crosscard.model.permutation import Permutation, can_reorder, guesses
from crosscard.model.places import live_tensors, same_layout
from crosscard.model.proof import Load, Sample, differences, disprove, other_state
from crosscard.model.trace import Copy
from crosscard.sync.format.coding import CodedLayer, Coding
from crosscard.sync.format.route import Route

log = logging.getLogger("crosscard")

LoadLayers = Callable[[Sequence[str], Mapping[str, torch.Tensor]], None]


class Plan(NamedTuple):
    """Together, these give the model what the server's reload of a whole version would."""

    copies: list[Copy]
    """Into the parameters as they lie in memory."""
    groups: list[LayerGroup]
    coding: Coding | None

    def routes(self, live: Mapping[str, torch.Tensor]) -> list[Route]:
        return [*routes_of(self.copies, live), *chain(*routes_of_coding(self.coding, live) if self.coding else ())]


def routes_of(copies: Iterable[Copy], live: Mapping[str, torch.Tensor]) -> list[Route]:
    return [
        Route(copy.name, copy.source.offset, copy.source.strides, copy.destination.within(live[copy.parameter]))
        for copy in copies
    ]


class Planner:
    """Makes one plan. Without `load_layers`, the server can reload only all of its model.

    `least` is the target's. Workers that load in lockstep must make the same loads here, and reach the same verdict.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        device: torch.device,
        fit: Fit,
        server: str,
        load: Load,
        load_layers: LoadLayers | None,
        least: Callable[[int], int],
        quantiser: Quantiser | None,
    ) -> None:
        self._model, self._device, self._fit, self._server = model, device, fit, server
        self._load, self._load_layers, self._least = load, load_layers, least
        self._layers = Layers(model, fit)
        self._copies = fit.trace.copies_by_parameter()
        """For each parameter that may yet be routed."""
        self._quantiser = quantiser
        self._coding = candidate(fit, live_tensors(model), quantiser) if quantiser else None
        """The layers that may yet take codes."""
        for parameter in self._coded():
            self._copies.pop(parameter, None)
        self._learned: dict[tuple[object, ...], Permutation] = {}

    def plan(self) -> Plan | str:
        """The plan, or why every version must be reloaded whole. Overwrites the weights."""
        if reason := self._rule_out():
            return reason
        groups, live = self._layers.groups(), live_tensors(self._model)
        self._drop(groups)
        addresses = {parameter: live[parameter].data_ptr() for parameter in (*self._copies, *self._coded())}
        routed = {storage_of(live[parameter]) for parameter in addresses}
        before, sample = other_state(self._model, routed), self._sample()
        del live  # a load may replace tensors, and free them
        self._load(sample.tensors())
        self._find_routes(sample, addresses)
        if self._quantiser:
            self._find_codes(sample, addresses)
        state = other_state(self._model, routed)
        if changed := set(differences(before, state)):
            derived = (held for held in holdings(self._model) if held.path in changed)
            self._layers.derive((held, f"{self._server} derives {held.path!r} from the weights") for held in derived)
        groups = self._layers.groups()
        self._drop(groups)
        plan = Plan([copy for copies in self._copies.values() for copy in copies], groups, self._coding)
        routes = plan.routes(live_tensors(self._model))
        own = zlib.crc32(repr([group.names for group in groups]).encode())
        if self._least(own) != -self._least(-own):
            return f"{self._server}'s workers load in lockstep, but would fall back for different tensors"
        if groups:
            if self._load_layers is None:
                return groups[0].reason
            failure = self._disprove_parts(routes, groups, sample, self._load_layers)
            if not self._least(int(failure is None)):
                failure = failure or "another worker cannot load a part of its model"
            return f"{groups[0].reason}, and {failure}" if failure else plan
        if self._learned:  # the values that a layout was learned from cannot also prove it
            return disprove(self._model, self._fit.specs, routes, self._load, self._server, self._codes) or plan
        return plan

    def _sample(self) -> Sample:
        return Sample(self._fit.specs, self._device, self._fit.ties(), self._codes)

    def _coded(self) -> list[str]:
        return [layer.name + end for layer in self._coding.layers for end in ("", SCALE)] if self._coding else []

    def _codes(self, sample: Sample) -> Iterable[tuple[str, torch.Tensor]]:
        assert self._coding is not None and self._quantiser is not None
        names = {piece.name: None for layer in self._coding.layers for piece in layer.pieces}
        return coded(((name, sample[name]) for name in names), self._coding, self._quantiser, self._device)

    def _drop(self, groups: Sequence[LayerGroup]) -> None:
        names = {name for group in groups for name in group.names}
        self._copies = {parameter: own for parameter, own in self._copies.items() if own[0].name not in names}
        if self._coding:
            layers = tuple(layer for layer in self._coding.layers if layer.pieces[0].name not in names)
            self._coding = replace(self._coding, layers=layers) if layers else None

    def _rule_out(self) -> str | None:
        """Fall back for what shows without a load. Returns a reason that holds for the whole model, if there is one."""
        live = live_tensors(self._model)
        for parameter in {*self._copies, *self._coded()} & live.keys():
            if live[parameter].device.type != self._device.type:
                return f"{parameter!r} is offloaded to {live[parameter].device}"
        for part, reason in self._obstacles(live):
            if self._load_layers is None or not self._layers.is_fed(part):
                return reason
            self._layers.fall_back(part, reason)
        # Random values in a quantised checkpoint's tensors, such as shapes and indices, could crash a kernel.
        packed = {spec.name for spec in self._fit.specs if spec.dtype.itemsize == 1 or not spec.dtype.is_floating_point}
        return next((group.reason for group in self._layers.groups() if packed.intersection(group.names)), None)

    def _obstacles(self, live: Mapping[str, torch.Tensor]) -> Iterator[tuple[torch.nn.Module | str, str]]:
        trace, dtypes = self._fit.trace, {spec.name: spec.dtype for spec in self._fit.specs}
        for name in sorted(trace.transformed):
            yield name, f"the loader transforms {name!r}"
        for parameter in sorted(trace.rewritten):
            yield self._layers.of(parameter), f"the loader transforms {parameter!r}"
        for parameter, copies in self._copies.items():
            created, held = trace.layout[parameter], live.get(parameter)
            if held is None or not (same_layout(held, created) or can_reorder(created, held)):
                yield copies[0].name, f"{self._server} repacks {parameter!r} after loading it"
                continue
            for route in routes_of(copies, live):
                if held.dtype != dtypes[route.name]:
                    yield route.name, f"the loader casts {route.name!r} to {held.dtype}"
                elif not route.direct:
                    yield route.name, f"the loader repeats values of {route.name!r}"

    def _find_routes(self, sample: Sample, addresses: Mapping[str, int]) -> None:
        """After a load of `sample`, find where each parameter holds its values."""
        live = live_tensors(self._model)
        for parameter, copies in self._copies.items():
            held = live.get(parameter)
            if held is None or held.data_ptr() != addresses[parameter]:
                self._layers.fall_back(copies[0].name, f"{self._server} replaces {parameter!r} as it loads")
                continue
            for guess in self._candidates(copies, held, sample):
                if sample.first_wrong(routes_of(guess, live)) is None:
                    self._copies[parameter] = guess
                    break
            else:
                self._layers.fall_back(copies[0].name, f"{self._server} transforms {copies[0].name!r} after loading it")

    def _find_codes(self, sample: Sample, addresses: Mapping[str, int]) -> None:
        """After a load of `sample`, find whether the shards of a layer share its scale, and which layers then fit."""
        # The shard that holds a layer's peak cannot tell, so the workers go by the worst of their counts.
        shared, wrong = self._coding, self._wrongly_coded(sample, addresses)
        if worst := -self._least(-len(wrong)):
            self._coding = shared and replace(shared, by_shard=True)
            by_shard = self._wrongly_coded(sample, addresses)
            self._coding, wrong = (self._coding, by_shard) if -self._least(-len(by_shard)) < worst else (shared, wrong)
        for layer in wrong:
            self._layers.fall_back(layer.pieces[0].name, f"{self._server} repacks {layer.name!r} after loading it")

    def _wrongly_coded(self, sample: Sample, addresses: Mapping[str, int]) -> Sequence[CodedLayer]:
        coding, live = self._coding, live_tensors(self._model)
        if coding is None:
            return ()
        if any(name not in live or live[name].data_ptr() != addresses[name] for name in self._coded()):
            return coding.layers
        routes = routes_of_coding(coding, live)
        try:
            wrong = set(sample.wrong(chain(*routes)))
        except (AttributeError, ImportError, RuntimeError, TypeError) as error:  # a release with another kernel
            log.warning("crosscard cannot call %s's quantising kernel: %r", self._server, error)
            return coding.layers
        return [layer for layer, own in zip(coding.layers, routes, strict=True) if wrong.intersection(own)]

    def _candidates(self, copies: list[Copy], held: torch.Tensor, sample: Sample) -> Iterator[list[Copy]]:
        parameter = copies[0].parameter
        created = self._fit.trace.layout[parameter]
        if same_layout(held, created):
            yield copies
        if not can_reorder(created, held):
            return
        kind = created.shape, held.shape, held.stride()

        def permutations() -> Iterator[Permutation]:
            if kind in self._learned:  # most layers are like an earlier one
                yield self._learned[kind]
            values = torch.zeros(created.shape, dtype=held.dtype, device=held.device)
            sample.write(routes_of(copies, {parameter: values}))
            yield from guesses(values, held)

        for permutation in permutations():
            followed = [permutation.follow(copy) if all(copy.destination.shape) else copy for copy in copies]
            if None not in followed:
                self._learned[kind] = permutation
                yield list(filter(None, followed))

    def _disprove_parts(
        self, routes: Sequence[Route], groups: Sequence[LayerGroup], first: Sample, load_layers: LoadLayers
    ) -> str | None:
        """Why writing the routes and loading each group alone is not the same as a whole load, or None where it is.

        The model holds `first`. The parts then bring it from one version to another, in one order and in the
        reverse, so that whichever of two parts depends on the other is once left stale.
        """

        def load_group(group: LayerGroup, sample: Sample) -> None:
            load_layers(group.layers, {name: sample[name] for name in group.names})

        routed = {storage_of(route.destination) for route in routes}
        second, expected = self._sample(), [other_state(self._model, routed)]
        self._load(second.tensors())
        wrong = second.first_wrong(routes)
        expected.append(other_state(self._model, routed))
        parts: list[Callable[[Sample], None]] = [partial(load_group, group) for group in groups]
        parts.append(lambda sample: sample.write(routes))
        for sample, state, order in zip((first, second), expected, (parts, parts[::-1]), strict=True):
            try:
                for part in order:
                    part(sample)
            except Exception as error:  # a model's loader may insist on seeing every tensor
                return f"cannot load a part of its model ({type(error).__name__}: {error!s:.200})"
            stale = differences(state, other_state(self._model, routed))
            wrong = wrong or sample.first_wrong(routes) or next(iter(stale), None)
        return wrong and f"loading a part of its model leaves {wrong!r} unlike a whole load"
