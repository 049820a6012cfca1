"""Proves routes against the server's own load. A checksum cannot: it reads through the routes that wrote."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import torch

from crosscard.serving.holdings import bits, fingerprint, holdings, storage_of
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.format.route import Route

_SEEDS = itertools.count(1)  # never repeated, so that a second proof changes whatever the first one changed

Load = Callable[[Iterator[tuple[str, torch.Tensor]]], None]


class Sample:
    """A version that is made a tensor at a time. Real weights can be constant or symmetric, and fit a wrong route."""

    def __init__(self, specs: Sequence[TensorSpec], device: torch.device, ties: Iterable[tuple[str, str]] = ()) -> None:
        self._specs, self._device = {spec.name: spec for spec in specs}, device
        self._seeds = dict(zip(self._specs, _SEEDS, strict=False))
        for one, other in ties:  # they share a place, and so must share their values
            self._seeds[other] = self._seeds[one]

    def __getitem__(self, name: str) -> torch.Tensor:
        spec, device = self._specs[name], self._device
        generator = torch.Generator(device).manual_seed(self._seeds[name])
        if not spec.dtype.is_floating_point:
            limit = 2 if spec.dtype == torch.bool else 100
            return torch.randint(limit, spec.shape, generator=generator, device=device).to(spec.dtype)
        dtype = spec.dtype if spec.dtype.itemsize > 1 else torch.float16  # torch draws no 8-bit floats
        return torch.empty(spec.shape, dtype=dtype, device=device).uniform_(-1, 1, generator=generator).to(spec.dtype)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, self[name]) for name in self._specs)

    def write(self, routes: Iterable[Route]) -> None:
        with torch.inference_mode():  # in which any tensor can be written
            for route, values in self._through(routes):
                route.destination.copy_(values)

    def first_wrong(self, routes: Iterable[Route]) -> str | None:
        """A tensor that the model does not hold where its route says."""
        pairs = self._through(routes)
        return next(
            (route.name for route, values in pairs if not torch.equal(bits(values), bits(route.destination))), None
        )

    def _through(self, routes: Iterable[Route]) -> Iterator[tuple[Route, torch.Tensor]]:
        for name, own in itertools.groupby(sorted(routes, key=lambda route: route.name), lambda route: route.name):
            tensor = self[name]
            for route in own:
                if route.destination.numel():
                    yield route, tensor.as_strided(route.destination.shape, route.strides, route.offset)


def disprove(
    model: torch.nn.Module, specs: Sequence[TensorSpec], routes: Sequence[Route], load: Load, server: str = "the server"
) -> str | None:
    """Why writing through `routes` is not the same as `load`, or None where it is. Overwrites the weights."""
    firsts: dict[int, str] = {}
    filled = (route for route in routes if route.destination.numel())
    ties = [(firsts.setdefault(route.destination.data_ptr(), route.name), route.name) for route in filled]
    sample = Sample(specs, routes[0].destination.device, ties)
    routed = {storage_of(route.destination) for route in routes}
    before = other_state(model, routed)
    load(sample.tensors())
    if name := sample.first_wrong(routes):
        return f"{server} transforms {name!r} after loading it"
    if paths := differences(before, other_state(model, routed)):
        return f"{server} derives {paths[0]!r} from the weights"
    return None


def other_state(model: torch.nn.Module, routed: Collection[int]) -> dict[str, int]:
    """A fingerprint of each tensor that the model holds outside the `routed` storages."""
    return {held.path: fingerprint(held.tensor) for held in holdings(model) if storage_of(held.tensor) not in routed}


def differences(expected: Mapping[str, int], state: Mapping[str, int]) -> list[str]:
    return [path for path, value in state.items() if expected.get(path) != value]
