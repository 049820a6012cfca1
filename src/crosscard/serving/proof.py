"""Proves routes against the server's own load. A checksum cannot: it reads through the routes that wrote."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch

from crosscard.serving.holdings import bits, fingerprint, holdings, storage_of
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.format.route import Route

_SEEDS = itertools.count(1)  # never repeated, so that a second proof changes whatever the first one changed


def disprove(
    model: torch.nn.Module,
    specs: Sequence[TensorSpec],
    routes: Sequence[Route],
    load: Callable[[Iterator[tuple[str, torch.Tensor]]], None],
    server: str = "the server",
) -> str | None:
    """Why writing through `routes` is not the same as `load`, or None where it is. Overwrites the weights.

    The values are random, because real weights can be constant or symmetric and then fit a wrong route.
    """
    device = routes[0].destination.device
    routes_of: dict[str, list[Route]] = {}
    for route in routes:
        routes_of.setdefault(route.name, []).append(route)
    seeds: dict[int, int] = {}

    def sample(spec: TensorSpec) -> torch.Tensor:
        # Tied names share a place, and so must share their values.
        seed = seeds.setdefault(routes_of[spec.name][0].destination.data_ptr(), next(_SEEDS))
        return _random(spec, seed, device)

    routed = {storage_of(route.destination) for route in routes}
    before = _other_state(model, routed)
    load((spec.name, sample(spec)) for spec in specs)
    for spec in specs:
        tensor = sample(spec)
        for route in routes_of[spec.name]:
            expected = tensor.as_strided(route.destination.shape, route.strides, route.offset)
            if not torch.equal(bits(expected), bits(route.destination)):
                return f"{server} transforms {spec.name!r} after loading it"
    for path, after in _other_state(model, routed).items():
        if before.get(path) != after:
            return f"{server} derives {path!r} from the weights"
    return None


def _random(spec: TensorSpec, seed: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    if not spec.dtype.is_floating_point:
        limit = 2 if spec.dtype == torch.bool else 100
        return torch.randint(limit, spec.shape, generator=generator, device=device).to(spec.dtype)
    dtype = spec.dtype if spec.dtype.itemsize > 1 else torch.float16  # torch draws no 8-bit floats
    return torch.empty(spec.shape, dtype=dtype, device=device).uniform_(-1, 1, generator=generator).to(spec.dtype)


def _other_state(model: torch.nn.Module, routed: set[int]) -> dict[str, int]:
    """A fingerprint of each tensor that the model holds outside the `routed` storages."""
    return {held.path: fingerprint(held.tensor) for held in holdings(model) if storage_of(held.tensor) not in routed}
