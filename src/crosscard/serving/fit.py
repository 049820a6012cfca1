"""Whether a trainer's manifest fits a server's model, worked out before any write."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from functools import reduce
from typing import NamedTuple

import torch

from crosscard.errors import MismatchError
from crosscard.serving import refusals
from crosscard.serving.places import live_tensors, same_layout
from crosscard.serving.trace import Copy, Trace, View, trace_load
from crosscard.sync.format.manifest import TensorSpec


class Parts(NamedTuple):
    """The parts of a server's model that a trainer may leave out."""

    language: str = ""
    """In a multimodal model, the prefix of the language model, which a text-only trainer's names lack."""
    towers: tuple[str, ...] = ()
    """The modules that text does not pass through. Each is fed whole or left as it is."""
    preserved: tuple[str, ...] = ()
    """Shell patterns for the parameters that the server keeps across versions."""
    renames: tuple[tuple[str, str], ...] = ()
    """Parts of a trainer's names, each with what the loader calls it."""


class Fit(NamedTuple):
    """How a manifest fits."""

    trace: Trace
    specs: list[TensorSpec]
    """The tensors that have a place, each in the dtype that it should arrive in."""
    loader_name: Callable[[str], str] = str
    skipped: frozenset[str] = frozenset()
    """Tensors that the loader must not see: an output layer, where the model uses its embedding for one."""
    preserved: tuple[str, ...] = ()
    """Tensors that would only overwrite what the server preserves."""
    unused: tuple[TensorSpec, ...] = ()
    """Tensors for a tower that the server does not run."""

    def ties(self) -> tuple[tuple[str, str], ...]:
        """Pairs of tensors that go to the same place."""
        firsts: dict[tuple[str, View], str] = {}
        pairs = {
            (firsts.setdefault(copy[2:], copy.name), copy.name) for copy in self.trace.copies if all(copy[3].shape)
        }
        return tuple(sorted((one, other) for one, other in pairs if one != other))


def fit(
    model: torch.nn.Module,
    manifest: Sequence[TensorSpec],
    parts: Parts,
    as_created: Callable[[], AbstractContextManager[None]],
    holds_last_shard: bool,
    whole: bool = True,
) -> Fit:
    """Trace the model's loader over `manifest`, and refuse by name whatever does not fit.

    Unless it is to be `whole`, the manifest may leave layers out.
    """

    heads = _missing_heads(model, manifest)

    def under(prefix: str) -> Fit:
        def loader_name(name: str) -> str:
            return prefix + reduce(lambda text, pair: text.replace(*pair), parts.renames, name)

        with as_created():
            trace = trace_load(model, [spec for spec in manifest if spec.name not in heads], loader_name)
        trace.copies += [
            copy._replace(name=head)
            for head, embedding in heads.items()
            for copy in trace.copies
            if copy.name == embedding
        ]
        live = live_tensors(model)
        preserved = {id(live[name]) for name in live if any(fnmatchcase(name, each) for each in parts.preserved)}
        idle = [tower for tower in parts.towers if not any(_within(name, tower) for name in trace.written)]
        left = {name for name in live if id(live[name]) in preserved or any(_within(name, each) for each in idle)}
        if whole:
            _refuse_unfed(trace, live, left)
        if holds_last_shard:
            _refuse_oversized(model, trace, manifest)
        trace.copies += _tied_copies(trace, manifest, live)
        specs = _accepted(trace, manifest)
        needed = trace.transformed | {
            copy.name for copy in trace.copies if id(live.get(copy.parameter)) not in preserved
        }
        absent = {tower.rpartition(".")[2] for tower in idle if not any(_within(name, tower) for name in live)}
        placed = {spec.name for spec in specs}
        unused = tuple(spec for spec in manifest if spec.name not in placed and absent & set(spec.name.split(".")))
        return Fit(trace, specs, loader_name, frozenset(heads), tuple(sorted(placed - needed)), unused)

    if not parts.language:
        return under("")
    words = {word for path in (parts.language, *parts.towers) for word in path.split(".")[-2:]} - {"", "model"}
    text_only = not any(words & set(spec.name.split(".")) for spec in manifest)
    likely, other = (parts.language, "") if text_only else ("", parts.language)
    try:
        return under(likely)
    except MismatchError as refusal:
        try:
            return under(other)
        except MismatchError:
            raise refusal from refusal.__cause__


def _missing_heads(model: torch.nn.Module, manifest: Sequence[TensorSpec]) -> dict[str, str]:
    """The trainer's output layer with its embedding, where the server's model has no layer of that name."""
    if any(name.endswith("lm_head") for name, _ in model.named_modules(remove_duplicate=False)):
        return {}
    return {
        head.name: spec.name
        for head in manifest
        if head.name.endswith("lm_head.weight")
        for spec in manifest
        if spec.shape == head.shape and (spec.name == head.tied_to or spec.name.endswith("embed_tokens.weight"))
    }


def _within(name: str, module: str) -> bool:
    return name == module or name.startswith(f"{module}.")


def _accepted(trace: Trace, manifest: Sequence[TensorSpec]) -> list[TensorSpec]:
    """The tensors that have a place here, each in the dtype that it should arrive in."""
    held: dict[str, set[torch.dtype]] = {}
    for copy in trace.copies:
        held.setdefault(copy.name, set()).add(trace.layout[copy.parameter].dtype)
    specs = []
    for spec in manifest:
        dtypes = held.get(spec.name, set())
        if spec.name in trace.transformed or len(dtypes) > 1:
            specs.append(spec)
        elif dtypes:
            (dtype,) = dtypes
            if dtype.is_floating_point != spec.dtype.is_floating_point:
                raise MismatchError(
                    f"{spec.name!r} is {spec.dtype} in the trainer and {dtype} in the server. "
                    + refusals.shape_advice(spec, torch.empty(0, dtype=dtype))
                )
            specs.append(spec._replace(dtype=dtype))
    return specs


def _tied_copies(trace: Trace, manifest: Sequence[TensorSpec], live: dict[str, torch.Tensor]) -> list[Copy]:
    """Copies for the names that the loader skips because it ties them to another, such as `lm_head.weight`."""
    placed = {copy.name for copy in trace.copies} | trace.transformed
    shapes = {spec.name: tuple(spec.shape) for spec in manifest}
    copies = []
    for name in shapes.keys() - placed:
        # Multimodal models keep their language model under a prefix.
        held = live.get(name)
        if held is None and name.count(".") == 1:
            held = next((tensor for path, tensor in live.items() if path.endswith(f".{name}")), None)
        if held is not None:
            copies += [
                copy._replace(name=name)
                for copy in trace.copies
                if live.get(copy.parameter) is held and shapes[copy.name] == shapes[name]
            ]
    return copies


def _refuse_oversized(model: torch.nn.Module, trace: Trace, manifest: Sequence[TensorSpec]) -> None:
    """A sharding loader takes its slice of a tensor that is too large, and says nothing."""
    ends: dict[str, int] = {}
    for name, (shape, strides, offset), _, _ in trace.copies:
        if all(shape):
            end = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            ends[name] = max(end, ends.get(name, 0))
    for spec in manifest:
        if spec.name in ends and spec.name not in trace.transformed and ends[spec.name] < math.prod(spec.shape):
            place = next(copy.parameter for copy in trace.copies if copy.name == spec.name)
            raise MismatchError(
                f"{spec.name!r} of shape {tuple(spec.shape)} is larger than its place in the server's "
                f"{refusals.describe(model, place, trace.layout[place])}. "
                + refusals.shape_advice(spec, trace.layout[place])
            )


def _refuse_unfed(trace: Trace, live: dict[str, torch.Tensor], left: set[str]) -> None:
    fed = {id(live[name]) for name in trace.written if name in live}
    unfed = []
    for name, created in trace.layout.items():
        held = live.get(name)
        # A parameter that is gone after loading, such as a KV-cache scale, is one that checkpoints may leave out.
        if not isinstance(created, torch.nn.Parameter) or held is None or not created.numel():
            continue
        if name not in trace.written:
            if id(held) not in fed and name not in left:
                unfed.append(repr(name))
        elif not _covered(created, held, trace.written[name]):
            unfed.append(f"part of {name!r} of shape {tuple(created.shape)}")
    if unfed:
        more = f" and {len(unfed) - 5} more" if len(unfed) > 5 else ""
        raise MismatchError(
            f"No tensor from the trainer feeds the server's {', '.join(unfed[:5])}{more}. "
            "Send every weight, the frozen ones too, and check `exclude`, and that both hold the same model."
        )


def _covered(created: torch.Tensor, held: torch.Tensor, views: set[View]) -> bool:
    """Whether `views` leave out nothing of a parameter but padding."""
    if sum(math.prod(view.shape) for view in views) >= getattr(created, "weight_loader_numel", created.numel()):
        return True
    if not same_layout(created, held):
        return created.ndim > 2  # repacked, so there is no telling; experts are the weights that kernels pad
    return created.ndim > 1 and int(held.count_nonzero()) <= sum(
        int(view.within(held).count_nonzero()) for view in views
    )
