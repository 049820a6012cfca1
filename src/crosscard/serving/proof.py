"""Proves routes against the server's own load. A checksum cannot: it reads through the routes that wrote."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType

import torch

from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.format.route import Route

_SEEDS = itertools.count(1)  # never repeated, so that a second proof changes whatever the first one changed
_SEARCH_DEPTH = 4
_CHUNK_BYTES = 1 << 24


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

    routed = {route.destination.untyped_storage().data_ptr() for route in routes}
    before = _other_state(model, routed)
    load((spec.name, sample(spec)) for spec in specs)
    for spec in specs:
        tensor = sample(spec)
        for route in routes_of[spec.name]:
            expected = tensor.as_strided(route.destination.shape, route.strides, route.offset)
            if not torch.equal(_bytes(expected), _bytes(route.destination)):
                return f"{server} transforms {spec.name!r} after loading it"
    for path, fingerprint in _other_state(model, routed).items():
        if before.get(path) != fingerprint:
            return f"{server} derives {path!r} from the weights"
    return None


def _random(spec: TensorSpec, seed: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    if not spec.dtype.is_floating_point:
        limit = 2 if spec.dtype == torch.bool else 100
        return torch.randint(limit, spec.shape, generator=generator, device=device).to(spec.dtype)
    dtype = spec.dtype if spec.dtype.itemsize > 1 else torch.float16  # torch draws no 8-bit floats
    return torch.empty(spec.shape, dtype=dtype, device=device).uniform_(-1, 1, generator=generator).to(spec.dtype)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _other_state(model: torch.nn.Module, routed: set[int]) -> dict[str, int]:
    """A fingerprint of each tensor that the model holds outside the `routed` storages."""
    state = {}
    seen: set[int] = set()
    for prefix, module in model.named_modules():
        for path, tensor in _tensors(vars(module), prefix, _SEARCH_DEPTH, seen):
            if tensor.is_meta or tensor.layout != torch.strided or tensor.untyped_storage().data_ptr() in routed:
                continue
            chunks = _bytes(tensor.data).split(_CHUNK_BYTES)
            state[path] = sum(int(chunk.sum(dtype=torch.int64)) for chunk in chunks)
    return state


def _tensors(value: object, path: str, depth: int, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors within `depth` steps of `value`. Kernels keep packed weights in helper objects and closures."""
    if isinstance(value, torch.Tensor):
        yield path, value
        return
    if depth == 0 or id(value) in seen or isinstance(value, torch.nn.Module | type):
        return
    seen.add(id(value))
    children: dict[object, object]
    if isinstance(value, dict):
        children = value
    elif isinstance(value, list | tuple):
        children = dict(enumerate(value))
    elif isinstance(value, FunctionType):
        children = {}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            try:
                children[name] = cell.cell_contents
            except ValueError:  # never assigned
                continue
    else:
        children = getattr(value, "__dict__", {})
    for key, child in list(children.items()):
        if "cache" not in str(key):  # the KV cache is large, and may be asleep
            yield from _tensors(child, f"{path}.{key}", depth - 1, seen)
