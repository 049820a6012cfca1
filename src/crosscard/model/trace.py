"""Finds where a model's `load_weights` puts each tensor, by running it on tensors that have no data."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from crosscard.errors import MismatchError
from crosscard.model.naming import Tensors
from crosscard.model.places import plain_name
from crosscard.model.refusals import cannot_load, is_packed, takes_no_whole_weights
from crosscard.sync.format.manifest import TensorSpec

_ATEN = torch.ops.aten


class View(NamedTuple):
    """A region of a tensor, in elements from the tensor's start."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor, start: int = 0) -> "View":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()) - start)

    def within(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.data.as_strided(self.shape, self.strides, tensor.storage_offset() + self.offset)


class Copy(NamedTuple):
    """`source` of the trainer's tensor `name` is copied to `destination` of the model's `parameter`."""

    name: str
    source: View
    parameter: str
    destination: View


@dataclass
class Trace:
    """What a model's loader did with a manifest."""

    layout: dict[str, torch.Tensor]
    """The parameters and buffers as the loader saw them."""
    copies: list[Copy] = field(default_factory=list)
    transformed: set[str] = field(default_factory=set)
    """Trainer tensors that reach the model by more than a copy."""
    written: dict[str, set[View]] = field(default_factory=dict)
    """Every region written in each parameter, padding included."""
    rewritten: set[str] = field(default_factory=set)
    """Parameters that the loader computes, and does not only copy or pad."""
    feeds: dict[str, set[str]] = field(default_factory=dict)
    """The trainer tensors that go into each of those."""
    quantised: dict[str, str] = field(default_factory=dict)
    """Whole weights, each with its layer, which is from a quantised checkpoint and cannot take them."""

    def copies_by_parameter(self) -> dict[str, list[Copy]]:
        """Each copy once, however often the loader makes it."""
        copies: dict[str, list[Copy]] = {}
        for copy in dict.fromkeys(self.copies):
            copies.setdefault(copy.parameter, []).append(copy)
        return copies

    def quantised_layers(self) -> dict[str, list[str]]:
        """The layers that are from a quantised checkpoint, each with its packed parameters."""
        layers: dict[str, list[str]] = {}
        for name, tensor in self.layout.items():
            if isinstance(tensor, torch.nn.Parameter) and tensor.ndim > 1 and is_packed(tensor.dtype):
                layer, _, own = name.rpartition(".")
                layers.setdefault(layer, []).append(own)
        return layers


def trace_load(
    model: torch.nn.Module,
    manifest: Sequence[TensorSpec],
    as_loaded: Callable[[Tensors], Tensors] = iter,
    whole: bool = True,
) -> Trace:
    """Run `model.load_weights` over `manifest`, in the form that it knows, and leave the model as it was.

    If it is to be loaded `whole`, a weight that a quantised layer cannot take is refused, and else only noted.
    """
    held = (*model.named_parameters(), *model.named_buffers())
    recorder = _Recorder({plain_name(name): tensor for name, tensor in held})
    sources = [recorder.source(spec) for spec in manifest]
    current: TensorSpec | None = None

    def stream() -> Iterator[tuple[str, torch.Tensor]]:
        nonlocal current
        for current, source in zip(manifest, sources, strict=True):
            yield current.name, source
        current = None

    def set_aside(layer: str, tensor: torch.Tensor) -> None:
        names = recorder.origins(tensor)
        if whole:
            raise takes_no_whole_weights(min(names), layer)
        recorder.trace.quantised |= dict.fromkeys(names, layer)

    try:
        with (
            attributes_kept(model),
            _catching_whole_weights(model, recorder.trace, set_aside),
            torch.no_grad(),
            recorder,
        ):
            model.load_weights(as_loaded(stream()))  # type: ignore[operator]
    except MismatchError:
        raise
    except Exception as error:
        raise cannot_load(model, current, error) from error
    return recorder.trace


@contextmanager
def _catching_whole_weights(
    model: torch.nn.Module, trace: Trace, catch: Callable[[str, torch.Tensor], None]
) -> Iterator[None]:
    """Have each quantised layer hand a whole weight to `catch`. Its loader would fail, or cast it with no scale."""

    def load(layer: str, own: Any, parameter: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if own and is_packed(loaded_weight.dtype):
            return own(parameter, loaded_weight, *args, **kwargs)
        catch(layer, loaded_weight)
        return True

    modules = {plain_name(path): module for path, module in model.named_modules()}
    with ExitStack() as undo:
        for layer, packed in trace.quantised_layers().items():
            parameters = modules[layer]._parameters
            # Unquantised, `qweight` would be `weight`, and the experts' `w2_weight_packed` would be `w2_weight`.
            for name in {re.sub(r"^(w\d+_)?.*", r"\1weight", each) for each in packed}:
                if parameters.get(name) is None:
                    parameters[name] = torch.nn.Parameter(torch.empty(0, device="meta"))
                    vars(parameters[name])["weight_loader"] = partial(load, layer, None)
                elif name in packed and (own := getattr(weight := parameters[name], "weight_loader", None)):
                    undo.callback(setattr, weight, "weight_loader", own)
                    weight.weight_loader = partial(load, layer, own)
        yield


@contextmanager
def attributes_kept(model: torch.nn.Module) -> Iterator[None]:
    """Put back every module's attributes, parameters and buffers on exit."""
    tables = [table for module in model.modules() for table in (vars(module), module._parameters, module._buffers)]
    saved: list[dict[str, Any]] = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, entries in zip(tables, saved, strict=True):
            table.clear()
            table.update(entries)


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class _Recorder(TorchDispatchMode):
    """Records writes to the model in place of making them. It acts on this thread alone."""

    def __init__(self, layout: dict[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = Trace(layout)
        self._holders: dict[int, list[str]] = {}
        for name, tensor in layout.items():
            self._holders.setdefault(_storage(tensor), []).append(name)
        self._sources: dict[int, TensorSpec] = {}
        self._derived: dict[int, set[str]] = {}  # each temporary, with the trainer tensors that went into it
        self._alive: list[torch.Tensor] = []  # a freed storage's identity would be used again

    def source(self, spec: TensorSpec) -> torch.Tensor:
        tensor = torch.empty(spec.shape, dtype=spec.dtype, device="meta")
        self._sources[_storage(tensor)] = spec
        self._derived[_storage(tensor)] = {spec.name}
        self._alive.append(tensor)
        return tensor

    def origins(self, tensor: torch.Tensor) -> set[str]:
        """The trainer tensors that went into `tensor`."""
        return self._derived.get(_storage(tensor), set())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        names = set().union(*map(self.origins, inputs))
        if func._schema.is_mutable:
            changed = kwargs.get("out", args[0])
            if self._write(func, changed, inputs, names):
                return changed
        elif func is _ATEN._to_copy.default and args[0].is_meta and kwargs.get("dtype") in (None, args[0].dtype):
            return _ATEN.alias.default(args[0])  # a move between devices
        elif func is _ATEN._local_scalar_dense.default and args[0].is_meta:
            self.trace.transformed |= names
            return torch.ones((), dtype=args[0].dtype).item()
        if any(tensor.is_meta for tensor in inputs):
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            if "device" in kwargs:
                kwargs["device"] = torch.device("meta")
        result = func(*args, **kwargs)
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                self._derived.setdefault(_storage(leaf), set()).update(names)
                self._alive.append(leaf)
        return result

    def _write(self, func: Any, changed: torch.Tensor, inputs: list[torch.Tensor], names: set[str]) -> bool:
        """Record an operation that changes `changed`. Returns whether to leave it undone."""
        storage = _storage(changed)
        if storage in self._derived:
            self._sources.pop(storage, None)
            self._derived[storage] |= names
            return not changed.is_meta and any(tensor.is_meta for tensor in inputs)
        if storage not in self._holders:  # a tensor that the model keeps beside its parameters
            self.trace.transformed |= names
            return True
        parameter = self._holder(changed)
        held = self.trace.layout[parameter]
        destination = View.of(changed, int(held.storage_offset()))
        self.trace.written.setdefault(parameter, set()).add(destination)
        spec = self._sources.get(_storage(inputs[1])) if func is _ATEN.copy_.default else None
        if spec is not None and inputs[1].dtype == spec.dtype and changed.dtype == held.dtype:
            source = View.of(inputs[1].expand(changed.shape))
            self.trace.copies.append(Copy(spec.name, source, parameter, destination))
        elif func not in (_ATEN.fill_.Scalar, _ATEN.zero_.default):
            self.trace.transformed |= names
            self.trace.rewritten.add(parameter)
            self.trace.feeds.setdefault(parameter, set()).update(names)
        return True

    def _holder(self, view: torch.Tensor) -> str:
        """The parameter that `view` is part of. Several may lie one after another in a storage."""
        starts = [(int(self.trace.layout[name].storage_offset()), name) for name in self._holders[_storage(view)]]
        before = [entry for entry in starts if entry[0] <= view.storage_offset()]
        return max(before or starts, key=lambda entry: entry[0])[1]
