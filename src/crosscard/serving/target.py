"""A server worker's model, as something that a receiver writes into."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from crosscard.errors import MismatchError, UsageError
from crosscard.serving.proof import disprove
from crosscard.serving.trace import Copy, Trace, View, trace_load
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.format.route import Route
from crosscard.sync.receiver.target import Target


class Loader(Protocol):
    """The server's own way to load the model."""

    obstacle: str | None
    """What rules routes out before any proof, if anything does."""
    holds_last_shard: bool
    """Whether this worker is known to take the end of each tensor that it takes any of."""

    def as_created(self) -> AbstractContextManager[None]:
        """Within this, the model's parameters are laid out as its loader expects."""

    def reload(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        """Load a whole version into the live weights."""


class ModelTarget(Target):
    """Writes into a model through proved routes, or else through its loader. Subclass it to name your server."""

    server = "the server"
    """What messages call the server."""
    wake_advice = "Wake them"
    logger = logging.getLogger("crosscard")

    def __init__(self, model: torch.nn.Module, device: torch.device, loader: Loader) -> None:
        self.device = device
        self.asleep: set[str] = set()
        """Tags for the memory that the server has given up. With "weights" among them, a sync is refused."""
        self.torn = False
        """Whether a version was opened and not verified."""
        self.fallback: str | None = None
        """Why every version goes through the server's own reload."""
        self._model = model
        self._loader = loader
        self._manifest: list[TensorSpec] | None = None
        self._trace = Trace({})
        self._specs: list[TensorSpec] = []
        self._routes: list[Route] | None = None
        self._addresses: list[tuple[dict[str, torch.nn.Parameter | None], str, int]] = []

    def accept(self, manifest: Sequence[TensorSpec]) -> dict[str, torch.dtype]:
        self.check()
        if list(manifest) != self._manifest:
            with self._loader.as_created():
                trace = trace_load(self._model, manifest)
            live = self._live()
            _refuse_unfed(trace, live)
            if self._loader.holds_last_shard:
                _refuse_oversized(trace, manifest)
            trace.copies += _tied_copies(trace, manifest, live)
            self._manifest, self._trace, self._specs = list(manifest), trace, _accepted(trace, manifest)
            self._routes = self.fallback = None
        return {spec.name: spec.dtype for spec in self._specs}

    def check(self) -> None:
        if "weights" in self.asleep:
            raise UsageError(f"The server's weights are asleep. {self.wake_advice}, then sync.")

    def open(self) -> Sequence[Route] | None:
        self.torn = True
        if self.fallback is None and (self._routes is None or self._moved()):
            self._routes = None
            self._prove()
            if self.fallback is None:
                self.logger.info("crosscard writes %d tensors straight into the weights", len(self._specs))
            else:
                self.logger.warning(
                    "crosscard sends every version whole, through %s's reload: %s", self.server, self.fallback
                )
        return self._routes

    def load(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        self._loader.reload(tensors)

    def _live(self) -> dict[str, torch.Tensor]:
        model = self._model
        return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))

    def _prove(self) -> None:
        live = self._live()
        self.fallback = self._loader.obstacle or self._obstacle(live)
        if self.fallback is not None:
            return
        routes = [
            Route(copy.name, copy.source.offset, copy.source.strides, copy.destination.within(live[copy.parameter]))
            for copy in dict.fromkeys(self._trace.copies)
        ]
        if indirect := next((route for route in routes if not route.direct), None):
            self.fallback = f"the loader repeats values of {indirect.name!r}"
            return
        filled = [route for route in routes if route.destination.numel()]
        names = {route.name for route in filled}
        specs = [spec for spec in self._specs if spec.name in names]
        self.fallback = disprove(self._model, specs, filled, self.load, self.server)
        if self.fallback is None:
            self._routes = routes
            self._addresses = [
                (module._parameters, name, parameter.data_ptr())
                for module in self._model.modules()
                for name, parameter in module.named_parameters(recurse=False)
            ]

    def _obstacle(self, live: dict[str, torch.Tensor]) -> str | None:
        trace = self._trace
        if computed := trace.transformed | trace.rewritten:
            return f"the loader transforms {min(computed)!r}"
        dtypes = {spec.name: spec.dtype for spec in self._specs}
        for copy in trace.copies:
            held = live.get(copy.parameter)
            if held is None or not _same_layout(held, trace.layout[copy.parameter]):
                return f"{self.server} repacks {copy.parameter!r} after loading it"
            if held.device.type != self.device.type:
                return f"{copy.parameter!r} is offloaded to {held.device}"
            if held.dtype != dtypes[copy.name]:
                return f"the loader casts {copy.name!r} to {held.dtype}"
        return None

    def _moved(self) -> bool:
        """Whether something else has replaced a parameter, which leaves its routes pointing at dead memory."""
        return any(
            (parameter := table.get(name)) is None or parameter.data_ptr() != address
            for table, name, address in self._addresses
        )


def _same_layout(one: torch.Tensor, other: torch.Tensor) -> bool:
    return (one.shape, one.stride(), one.dtype) == (other.shape, other.stride(), other.dtype)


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
                    "Send it in the form that the server's checkpoint has."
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


def _refuse_oversized(trace: Trace, manifest: Sequence[TensorSpec]) -> None:
    """A sharding loader takes its slice of a tensor that is too large, and says nothing."""
    ends: dict[str, int] = {}
    for name, (shape, strides, offset), _, _ in trace.copies:
        if all(shape):
            end = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            ends[name] = max(end, ends.get(name, 0))
    for spec in manifest:
        if spec.name in ends and spec.name not in trace.transformed and ends[spec.name] < math.prod(spec.shape):
            raise MismatchError(
                f"{spec.name!r} of shape {tuple(spec.shape)} is larger than its place in the server. "
                "Check that the trainer and the server hold the same model."
            )


def _refuse_unfed(trace: Trace, live: dict[str, torch.Tensor]) -> None:
    fed = {id(live[name]) for name in trace.written if name in live}
    unfed = []
    for name, created in trace.layout.items():
        held = live.get(name)
        # A parameter that is gone after loading, such as a KV-cache scale, is one that checkpoints may leave out.
        if not isinstance(created, torch.nn.Parameter) or held is None or not created.numel():
            continue
        if name not in trace.written:
            if id(held) not in fed:
                unfed.append(repr(name))
        elif not _covered(created, held, trace.written[name]):
            unfed.append(f"part of {name!r}")
    if unfed:
        more = f" and {len(unfed) - 5} more" if len(unfed) > 5 else ""
        raise MismatchError(
            f"No tensor from the trainer feeds the server's {', '.join(unfed[:5])}{more}. "
            "Send every weight, the frozen ones too, and check that both hold the same model."
        )


def _covered(created: torch.Tensor, held: torch.Tensor, views: set[View]) -> bool:
    """Whether `views` leave out nothing of a parameter but padding."""
    if sum(math.prod(view.shape) for view in views) >= getattr(created, "weight_loader_numel", created.numel()):
        return True
    if not _same_layout(created, held):
        return created.ndim > 2  # repacked, so there is no telling; experts are the weights that kernels pad
    return created.ndim > 1 and int(held.count_nonzero()) <= sum(
        int(view.within(held).count_nonzero()) for view in views
    )
