"""Where each tensor of an adapter lives in vLLM's stacked LoRA weights.

vLLM's own `set_lora` says: it is run on a stand-in for each layer, with every element replaced by its number.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from crosscard.errors import MismatchError
from crosscard.integrations.vllm import adapter
from crosscard.policy.adapter import A, NotAdapted, Shapes
from crosscard.sync.format.route import Route

_STACKS = ("lora_a_stacked", "lora_b_stacked")


class Place(NamedTuple):
    """Rows of one matrix of a stack, in any slot, and the part of the tensor `name` that they hold."""

    name: str
    offset: int
    strides: tuple[int, int]
    stack: torch.Tensor
    rows: slice
    columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns

    def route(self, slot: int) -> Route:
        return Route(self.name, self.offset, self.strides, _matrix(self.stack, slot)[self.rows, : self.columns])


class Layout(NamedTuple):
    """An adapter of one set of shapes, in this worker."""

    places: Sequence[Place] = ()
    layers: Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]] = {}
    """The shapes of A and B, for each adapted layer, by the server's name for it."""

    def blank(self, lora_id: int, dtype: torch.dtype) -> Any:
        """The adapter as vLLM is given it: zeros, from which it sets whatever flags and ranks it keeps for a slot."""
        from vllm.lora.lora_model import LoRAModel
        from vllm.lora.lora_weights import LoRALayerWeights

        # vLLM takes no adapter without weights, so an empty one gets some for a layer that no model has.
        layers = self.layers or {adapter.NAME: ((1, 1), (1, 1))}
        weights = {
            name: LoRALayerWeights(name, a[0], a[0], *(torch.zeros(each, dtype=dtype, device="cpu") for each in (a, b)))
            for name, (a, b) in layers.items()
        }
        return LoRAModel(lora_id, max(a[0] for a, _ in layers.values()), weights)


def places_in(layer: Any, a: str | Sequence[str | None], b: str | Sequence[str | None], shapes: Shapes) -> list[Place]:
    """Where `layer` puts the tensors named `a` and `b`. A packed layer takes lists, with None for a part left alone."""
    names = [name for name in tree_leaves((a, b)) if name is not None]
    firsts, numbered, count = {}, {}, 1
    for name in names:
        size = torch.Size(shapes[name]).numel()
        firsts[name], numbered[name] = count, torch.arange(count, count + size, dtype=torch.int32).view(shapes[name])
        count += size
    described = " and ".join(f"{name!r} {list(shapes[name])}" for name in names)
    try:
        filled = _set_on_stand_in(layer, *tree_map_only(str, numbered.__getitem__, (a, b)))
    except Exception as error:
        raise NotAdapted(
            f"vLLM's {type(layer).__name__} cannot hold {described} ({type(error).__name__}: {error!s:.200}). "
            "Check that both sides hold the same model."
        ) from error
    places = []
    for stack, matrix in zip(_stacks(layer), filled, strict=True):
        if not matrix.any():
            continue
        name = max((name for name in names if firsts[name] <= matrix[0, 0]), key=firsts.__getitem__, default=names[0])
        found = list(_places_of(name, firsts[name], stack, matrix))
        if not _explains(found, numbered[name], matrix):
            raise NotAdapted(f"vLLM's {type(layer).__name__} lays out {name!r} in a way that crosscard cannot follow.")
        # vLLM would pad the tensor of a narrower model, as it pads a lower rank. An embedding's A is transposed.
        across = name.endswith(A) and stack.ndim == 4
        if (found[0].columns < matrix.shape[1]) if across else (found[-1].rows.stop < matrix.shape[0]):
            raise MismatchError(
                f"{name!r} has the shape {list(shapes[name])}, which does not fill the server's layer. "
                "Check that both sides hold the same model.",
                finding="sync-shape-mismatch",
            )
        places += found
    return places


def _stacks(layer: Any) -> list[torch.Tensor]:
    return list(tree_leaves([getattr(layer, name) for name in _STACKS]))


def _matrix(stack: torch.Tensor, slot: int) -> torch.Tensor:
    return stack[slot].view(stack.shape[-2:])


def _set_on_stand_in(layer: Any, a: Any, b: Any) -> list[torch.Tensor]:
    """The matrices that `set_lora` leaves in a copy of `layer` with one slot of integers, and no other memory."""
    stand_in = object.__new__(type(layer))
    own = vars(stand_in)
    with torch.inference_mode(False):  # under which tensors count their writes
        for name, value in vars(layer).items():
            if name in _STACKS:
                own[name] = tree_map_only(
                    torch.Tensor, lambda t: torch.zeros(1, *t.shape[1:], dtype=torch.int32), value
                )
            elif _tensors_in(value):
                own[name] = tree_map_only(torch.Tensor, lambda t: torch.empty(t.shape, device="meta"), value)
            else:
                own[name] = value.copy() if type(value) in (dict, set, list) else value  # such as each slot's rank
        before = {name: _tensors_in(value) for name, value in own.items()}
        stand_in.set_lora(0, a, b)
    for name in own.keys() - _STACKS:
        held = _tensors_in(own[name])
        if list(map(id, held)) != list(map(id, before.get(name, ()))) or any(each._version for each in held):
            raise NotImplementedError(f"it also keeps {name!r}, which a sync would leave stale")
    return [_matrix(stack, 0) for stack in _stacks(stand_in)]


def _tensors_in(value: object) -> list[torch.Tensor]:
    items = value if isinstance(value, tuple | list) else (value,)
    return [each for each in items if isinstance(each, torch.Tensor)]


def _places_of(name: str, first: int, stack: torch.Tensor, matrix: torch.Tensor) -> Iterator[Place]:
    """Runs of rows that step evenly through their tensor. A shard of a fused layer has one for each part."""
    height, width = int(matrix[:, 0].count_nonzero()), int(matrix[0].count_nonzero())
    starts = matrix[:height, 0]
    steps = starts.diff()
    down = int(steps.mode().values) if height > 1 else 1
    across = int(matrix[0, 1] - matrix[0, 0]) if width > 1 else 1
    edges = [0, *((steps != down).nonzero()[:, 0] + 1).tolist(), height]
    for top, bottom in pairwise(edges if height else ()):
        yield Place(name, int(starts[top]) - first, (down, across), stack, slice(top, bottom), width)


def _explains(places: Sequence[Place], numbered: torch.Tensor, matrix: torch.Tensor) -> bool:
    """Whether writing through `places`, into zeros, gives `matrix`."""
    written = torch.zeros_like(matrix)
    try:
        for place in places:
            part = written[place.rows, : place.columns]
            part.copy_(numbered.as_strided(part.shape, place.strides, place.offset))
    except RuntimeError:  # a stride is negative, or leads out of the tensor
        return False
    return torch.equal(written, matrix)
