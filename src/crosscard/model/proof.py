"""Proves that the server's own load acts, and routes against it. A checksum cannot: it reads what was written."""

import itertools
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import torch

from crosscard.model.holdings import bits, fingerprint, holdings, storage_of, tensors_in
from crosscard.model.places import live_tensors, plain_name, same_layout
from crosscard.model.trace import Trace, View
from crosscard.sync.codec.tensor_bytes import INTEGERS
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.format.route import Route

_SAMPLES = itertools.count(1)  # never repeated, so that a second proof changes whatever the first one changed
_REGIONS = 8

Load = Callable[[Iterator[tuple[str, torch.Tensor]]], None]
Derive = Callable[["Sample"], Iterable[tuple[str, torch.Tensor]]]
"""Makes the entries that routes name and the manifest does not: see `coded.py`."""


class Sample:
    """A version that is made a tensor at a time. Real weights can be constant or symmetric, and fit a wrong route."""

    def __init__(
        self,
        specs: Sequence[TensorSpec],
        device: torch.device,
        ties: Iterable[tuple[str, str]] = (),
        derive: Derive = lambda _: (),
    ) -> None:
        self._specs, self._device, self._derive = {spec.name: spec for spec in specs}, device, derive
        number = next(_SAMPLES)
        # By name, as workers that share a scale must have the same values, whichever tensors each takes.
        self._seeds = {name: zlib.crc32(name.encode(), number) for name in self._specs}
        for one, other in ties:  # they share a place, and so must share their values
            self._seeds[other] = self._seeds[one]

    def __getitem__(self, name: str) -> torch.Tensor:
        spec, device = self._specs[name], self._device
        generator = torch.Generator(device).manual_seed(self._seeds[name])
        if not spec.dtype.is_floating_point:
            limit = 2 if spec.dtype == torch.bool else 100
            return torch.randint(limit, spec.shape, generator=generator, device=device).to(spec.dtype)
        dtype = spec.dtype if spec.dtype.itemsize > 1 else torch.float16  # torch draws no 8-bit floats
        values = torch.empty(spec.shape, dtype=dtype, device=device).uniform_(-1, 1, generator=generator)
        if values.ndim == 2:  # so that each layer has a scale of its own, and each shard another
            values.view(-1)[:1] = 1.1 + self._seeds[name] % 900 / 1000
        return values.to(spec.dtype)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, self[name]) for name in self._specs)

    def write(self, routes: Iterable[Route]) -> None:
        with torch.inference_mode():  # in which any tensor can be written
            for route, values in self._through(routes):
                route.destination.copy_(values)

    def first_wrong(self, routes: Iterable[Route]) -> str | None:
        """A tensor that the model does not hold where its route says."""
        return next((route.name for route in self.wrong(routes)), None)

    def wrong(self, routes: Iterable[Route]) -> Iterator[Route]:
        return (
            route for route, values in self._through(routes) if not torch.equal(bits(values), bits(route.destination))
        )

    def _through(self, routes: Iterable[Route]) -> Iterator[tuple[Route, torch.Tensor]]:
        by_name: dict[str, list[Route]] = {}
        for route in routes:
            by_name.setdefault(route.name, []).append(route)
        own = [name for name in sorted(by_name) if name in self._specs]
        derived = self._derive(self) if len(own) < len(by_name) else ()
        for name, tensor in itertools.chain(((name, self[name]) for name in own), derived):
            for route in by_name.get(name, ()):
                if route.destination.numel():
                    yield route, tensor.as_strided(route.destination.shape, route.strides, route.offset)


def disprove(
    model: torch.nn.Module,
    specs: Sequence[TensorSpec],
    routes: Sequence[Route],
    load: Load,
    server: str,
    derive: Derive,
) -> str | None:
    """Why writing through `routes` is not the same as `load`, or None where it is. Overwrites the weights."""
    firsts: dict[int, str] = {}
    filled = (route for route in routes if route.destination.numel())
    ties = [(firsts.setdefault(route.destination.data_ptr(), route.name), route.name) for route in filled]
    sample = Sample(specs, routes[0].destination.device, ties, derive)
    routed = {storage_of(route.destination) for route in routes}
    before = other_state(model, routed)
    load(sample.tensors())
    if name := sample.first_wrong(routes):
        return f"{server} transforms {name!r} after loading it"
    if paths := differences(before, other_state(model, routed)):
        return f"{server} derives {paths[0]!r} from the weights"
    return None


def spoil(model: torch.nn.Module, trace: Trace) -> Callable[[], list[str]]:
    """Flip a bit of each live value that a load should write. What is returned names those that it then has not.

    Real weights prove nothing by themselves: at the first sync they are often those that the server holds.
    """
    parts = _written(model, trace)
    with torch.inference_mode():  # in which any tensor can be written
        for tensor in {(each.data_ptr(), each.shape): each for each in parts.values()}.values():
            tensor.view(INTEGERS[tensor.element_size()]).bitwise_xor_(1)
    before = {key: fingerprint(tensor) for key, tensor in parts.items()}

    def left_alone() -> list[str]:
        same = (key for key, tensor in _written(model, trace).items() if fingerprint(tensor) == before.get(key))
        return list(dict.fromkeys(parameter for parameter, _ in same))

    return left_alone


def _written(model: torch.nn.Module, trace: Trace) -> dict[tuple[str, View | None], torch.Tensor]:
    """Each region that the loader feeds, or of whatever the server has made of its parameter."""
    live, found = live_tensors(model), dict[tuple[str, View | None], torch.Tensor]()
    fed: dict[str, set[View]] = {name: trace.written[name] for name in trace.rewritten}
    for copy in trace.copies:
        fed.setdefault(copy.parameter, set()).add(copy.destination)
    modules = {plain_name(path): module for path, module in model.named_modules()}
    stand_ins = {}
    for parameter, views in fed.items():
        held = live.get(parameter)
        if held is not None and same_layout(held, trace.layout[parameter]):
            # A few are enough, of a layer's hundreds of experts.
            found |= {(parameter, view): view.within(held) for view in sorted(views)[:: -(-len(views) // _REGIONS) | 1]}
        elif held is not None and held.numel():
            found[parameter, None] = held.data
        else:  # packed for a kernel
            kept = [each.data for _, each in tensors_in(vars(modules[parameter.rpartition(".")[0]]))]
            if large := [each for each in kept if 8 * each.numel() >= trace.layout[parameter].numel()]:
                stand_ins[parameter] = max(large, key=torch.Tensor.numel)
    # A dropped parameter's stand-in may be its neighbour, and a bit that is flipped twice proves nothing.
    seen = set(map(storage_of, found.values()))
    found |= {(parameter, None): each for parameter, each in stand_ins.items() if storage_of(each) not in seen}
    return {key: each for key, each in found.items() if each.numel() and each.element_size() in INTEGERS}


def other_state(model: torch.nn.Module, routed: Collection[int]) -> dict[str, int]:
    """A fingerprint of each tensor that the model holds outside the `routed` storages."""
    return {held.path: fingerprint(held.tensor) for held in holdings(model) if storage_of(held.tensor) not in routed}


def differences(expected: Mapping[str, int], state: Mapping[str, int]) -> list[str]:
    return [path for path, value in state.items() if expected.get(path) != value]
