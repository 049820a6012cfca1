"""Whether a trainer's manifest fits a server's model, worked out before any write."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch

from crosscard.errors import MismatchError
from crosscard.model import refusals
from crosscard.model.naming import Conversions, Naming, Tensors
from crosscard.model.places import live_tensors, same_layout
from crosscard.model.trace import Copy, Trace, View, trace_load
from crosscard.sync.format.manifest import TensorSpec


class Parts(NamedTuple):
    """The parts of a server's model that a trainer may leave out, and what a trainer may call them."""

    language: str = ""
    """In a multimodal model, the prefix of the language model, which a text-only trainer's names lack."""
    towers: tuple[str, ...] = ()
    """The modules that text does not pass through. Each is fed whole or left as it is."""
    preserved: tuple[str, ...] = ()
    """Shell patterns for the parameters that the server keeps across versions."""
    conversions: Conversions = Conversions()
    """What Transformers does to the model's checkpoint."""
    text_conversions: Conversions = Conversions()
    """The same, for the language model alone."""
    levels: tuple[tuple[str, str], ...] = ()
    """See `Naming`."""

    def namings(self, text_only: bool = False) -> Iterator[Naming]:
        """Each way in which a trainer's names may become the loader's. Only the later ones have a cost."""
        ways = [("", self.conversions), (self.language, self.text_conversions)][: 1 + bool(self.language)]
        depths = dict.fromkeys([(), self.levels])
        for prefix, conversions in reversed(ways) if text_only else ways:
            yield from (Naming(prefix=prefix, levels=levels) for levels in depths)
            if conversions:
                yield from (Naming(conversions, prefix, levels) for levels in depths)


class Fit(NamedTuple):
    """How a manifest fits."""

    trace: Trace
    specs: list[TensorSpec]
    """The tensors that have a place, each in the dtype that it should arrive in."""
    loader_name: Naming = Naming()
    """From a trainer's name to the loader's. Give the loader its tensors through `as_loaded`."""
    skipped: frozenset[str] = frozenset()
    """Tensors that the loader must not see: an output layer, where the model uses its embedding for one."""
    preserved: tuple[str, ...] = ()
    """Tensors that would only overwrite what the server preserves."""
    unused: tuple[TensorSpec, ...] = ()
    """Tensors that the server drops from any checkpoint, as for a tower that it does not run, or cuts short."""
    unfed: tuple[str, ...] = ()
    """The server's parameters that the manifest leaves out, or leaves out a part of."""
    left: tuple[str, ...] = ()
    """Those that it leaves out, as a whole version may: an idle tower's, and the preserved ones."""

    def as_loaded(self, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        """A trainer's tensors as the loader takes them, which for stacked experts may be one by one."""
        return self.loader_name.tensors(each for each in tensors if each[0] not in self.skipped)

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

    Unless it is to be `whole`, the manifest may leave layers out, and may hold whole weights for the layers of a
    quantised checkpoint. Those are in `trace.quantised`, and not among the `specs`.
    """
    heads = _missing_heads(model, manifest)
    progress = 0

    def under(naming: Naming) -> Fit:
        nonlocal progress

        def counted(tensors: Tensors) -> Tensors:
            nonlocal progress
            for each in tensors:
                yield each
                progress += 1

        with as_created():
            fed = [spec for spec in manifest if spec.name not in heads]
            trace = trace_load(model, fed, lambda tensors: naming.tensors(counted(tensors)), whole)
        trace.copies += [
            copy._replace(name=head)
            for head, embedding in heads.items()
            for copy in trace.copies
            if copy.name == embedding
        ]
        progress = len({copy.name for copy in trace.copies} | trace.transformed)
        live = live_tensors(model)
        preserved = {id(live[name]) for name in live if any(fnmatchcase(name, each) for each in parts.preserved)}
        idle = [tower for tower in parts.towers if not any(_within(name, tower) for name in trace.written)]
        unfed = _unfed(trace, live)
        left = [
            name
            for name in unfed
            if name not in trace.written and (id(live[name]) in preserved or any(_within(name, each) for each in idle))
        ]
        unfed = [name for name in unfed if name not in left]
        if whole and unfed:
            raise _unfed_refusal(trace, unfed)
        if holds_last_shard:
            _refuse_oversized(model, trace, manifest)
        trace.copies += _tied_copies(trace, manifest, live)
        specs = _accepted(trace, manifest)
        needed = trace.transformed | {
            copy.name for copy in trace.copies if id(live.get(copy.parameter)) not in preserved
        }
        placed = {spec.name for spec in specs}
        dropped = [spec for spec in manifest if spec.name not in placed and spec.name not in trace.quantised]
        unused = tuple(_unused(model, parts, naming, trace, dropped))
        only_preserved = tuple(sorted(placed - needed))
        return Fit(trace, specs, naming, frozenset(heads), only_preserved, unused, tuple(unfed), tuple(left))

    words = {word for path in (parts.language, *parts.towers) for word in path.split(".")[-2:]} - {"", "model"}
    text_only = not any(words & set(spec.name.split(".")) for spec in manifest)
    # A loader may pass over a name that it does not know, so a naming is right only once it places every tensor.
    attempts: list[tuple[int, Fit | MismatchError]] = []
    for naming in parts.namings(text_only):
        progress = 0
        try:
            found = under(naming)
        except MismatchError as refusal:
            attempts.append((progress, refusal))
            continue
        if (known := len(found.specs) + len(found.unused) + len(found.trace.quantised)) >= len(manifest):
            return found
        attempts.append((known, found))
    _, best = max(attempts, key=lambda attempt: attempt[0])  # the one that went furthest shows the real fault
    if isinstance(best, MismatchError):
        raise best
    return best


def _missing_heads(model: torch.nn.Module, manifest: Sequence[TensorSpec]) -> dict[str, str]:
    """The trainer's output layer with its embedding, where the server's model has no such layer of its own."""
    if any(name.endswith("lm_head") for name, _ in model.named_modules(remove_duplicate=False)):
        # Some loaders refuse the name of a layer that they tie.
        live = live_tensors(model)
        own = {id(live[name]) for name in live if name.endswith("lm_head.weight")}
        tied = any(id(live[name]) in own for name in live if not name.endswith("lm_head.weight"))
        return {each.name: each.tied_to for each in manifest if tied and each.tied_to and each.name == "lm_head.weight"}
    return {
        head.name: spec.name
        for head in manifest
        if head.name.endswith("lm_head.weight")
        for spec in manifest
        if spec.shape == head.shape and (spec.name == head.tied_to or spec.name.endswith("embed_tokens.weight"))
    }


def _unused(
    model: torch.nn.Module, parts: Parts, naming: Naming, trace: Trace, dropped: Sequence[TensorSpec]
) -> Iterator[TensorSpec]:
    """Of the tensors that the loader `dropped`, those that it has a reason to drop."""
    quantised = trace.quantised_layers()
    # Such a layer's checkpoint has tensors that only some kernels read, as GPTQ has `g_idx`.
    packed = {copy.name.rpartition(".")[0] for copy in trace.copies if copy.parameter.rpartition(".")[0] in quantised}
    for spec in dropped:
        if (
            spec.name.rpartition(".")[0] in packed
            or any(_is_cut_off(model, tower, naming(spec.name)) for tower in parts.towers)
            or parts.conversions.ignores(spec.name)
        ):
            yield spec


def _is_cut_off(model: torch.nn.Module, tower: str, name: str) -> bool:
    """Whether `name` is of a part of `tower` that the server has not built: all of it, its last layers, or its end."""
    path, own = name.split(".")[:-1], tower.rpartition(".")[2]
    if own not in name.split("."):
        return False
    if not any(_within(each, tower) for each, _ in model.named_parameters()):
        return True
    module = model.get_submodule(tower) if own in path else None
    for step in path[path.index(own) + 1 :] if module else ():
        if isinstance(module, torch.nn.ModuleList) and step.isdigit() and int(step) >= len(module):
            return True
        if not hasattr(module, step):
            return False
        if isinstance(module := getattr(module, step), torch.nn.Identity | None):
            return True
    return False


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
                    + refusals.shape_advice(spec, torch.empty(0, dtype=dtype)),
                    finding="sync-shape-mismatch",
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
                + refusals.shape_advice(spec, trace.layout[place]),
                finding="sync-shape-mismatch",
            )


def _unfed(trace: Trace, live: dict[str, torch.Tensor]) -> list[str]:
    fed, aside = {id(live[name]) for name in trace.written if name in live}, set(trace.quantised.values())
    unfed = []
    for name, created in trace.layout.items():
        held = live.get(name)
        # A parameter that is gone after loading, such as a KV-cache scale, is one that checkpoints may leave out.
        if not isinstance(created, torch.nn.Parameter) or held is None or not created.numel():
            continue
        if name.rpartition(".")[0] in aside:
            continue
        if not (_covered(created, held, trace.written[name]) if name in trace.written else id(held) in fed):
            unfed.append(name)
    return unfed


def _unfed_refusal(trace: Trace, names: Sequence[str]) -> MismatchError:
    shown = [
        f"part of {name!r} of shape {tuple(trace.layout[name].shape)}" if name in trace.written else repr(name)
        for name in names[:5]
    ]
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return MismatchError(
        f"No tensor from the trainer feeds the server's {', '.join(shown)}{more}. "
        "Send every weight, the frozen ones too, and check `exclude`, and that both hold the same model.",
        finding="sync-name-mismatch",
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
