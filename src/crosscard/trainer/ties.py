"""Refuses a trainer that keeps apart what a server holds as one tensor."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from crosscard.errors import MismatchError
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.weights import is_sharded

Ties = Sequence[tuple[str, str]]

_SAMPLE = 1 << 16
_UNTIE = "serve a checkpoint that has both tensors, with tie_word_embeddings false"


def refuse_untied(model: Any) -> None:
    """For a server whose output layer is its embedding: refuse a model that trains the two apart."""
    layers: list[Any] = [getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output")]
    if not all(isinstance(layer, torch.nn.Module) for layer in layers):
        return
    # An adapter counts as part of its layer. Those that PEFT ties share their memory.
    held = [{_memory(each): each for name, each in layer.named_parameters() if name != "bias"} for layer in layers]
    both = held[0] | held[1]
    if not any(both[key].requires_grad for key in held[0].keys() ^ held[1].keys()):
        return
    names = {id(module): name for name, module in model.named_modules()}
    embedding, head = (names.get(id(layer), "?") for layer in layers)
    step = f"Tie them in the trainer (tie_word_embeddings), or {_UNTIE}."
    if held[0].keys() & held[1].keys():
        step = (
            "An adapter or a saved copy changes one and not the other. Leave both out of PEFT's target_modules and "
            f"modules_to_save, or set ensure_weight_tying=True, or untie them on both sides: {_UNTIE}."
        )
    raise MismatchError(
        f"The trainer trains {embedding!r} and {head!r} apart, and the server ties them. {step}",
        finding="sync-policy-mismatch",
    )


def undeclared(ties: Ties, manifest: Sequence[TensorSpec]) -> Ties:
    """The server's ties between tensors that the trainer sends separately, and whose values must be compared."""
    roots = {spec.name: spec.tied_to or spec.name for spec in manifest}
    return [(one, other) for one, other in ties if one in roots and other in roots and roots[one] != roots[other]]


def compare_held(tensors: Mapping[str, torch.Tensor], ties: Ties) -> None:
    for one, other in ties:
        if not _equal(tensors[one], tensors[other]):
            raise _differ(one, other)


def compare_passing(items: Iterable[Any], ties: Ties) -> Iterator[Any]:
    """Pass a stream on, comparing samples: a tensor is gone by the time that its twin comes."""
    twins = dict(ties) | {other: one for one, other in ties}
    samples: dict[str, torch.Tensor] = {}
    for item in items:
        if (name := item[0]) in twins:
            samples[name] = item[1].detach().flatten()[:: item[1].numel() // _SAMPLE | 1].clone()
            if twins[name] in samples and not _equal(samples[name], samples[twins[name]]):
                raise _differ(twins[name], name)
        yield item
        del item


def _memory(parameter: torch.Tensor) -> int:
    return id(parameter) if is_sharded(parameter) else parameter.data_ptr() or id(parameter)


def _equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(one, other.to(one))


def _differ(one: str, other: str) -> MismatchError:
    return MismatchError(
        f"{one!r} and {other!r} differ in the trainer, and the server ties them. Tie them in the trainer "
        f"(tie_word_embeddings), or {_UNTIE}.",
        finding="sync-policy-mismatch",
    )
