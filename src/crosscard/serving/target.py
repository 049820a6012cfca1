"""A server worker's model, as something that a receiver writes into."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from typing import Protocol

import torch

from crosscard.errors import MismatchError, UsageError
from crosscard.serving.copies import Copies, Lookalikes
from crosscard.serving.fit import Fit, Parts, fit
from crosscard.serving.places import Places, live_tensors, same_layout
from crosscard.serving.proof import disprove
from crosscard.serving.trace import Trace
from crosscard.sync.format.manifest import TensorSpec, some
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
    eager_advice = "Start it without graphs"
    logger = logging.getLogger("crosscard")

    def __init__(self, model: torch.nn.Module, device: torch.device, loader: Loader) -> None:
        self.device = device
        self.asleep: set[str] = set()
        """Tags for the memory that the server has given up. With "weights" among them, a sync is refused."""
        self.torn = False
        """Whether a version was opened and not verified."""
        self.fallback: str | None = None
        """Why every version goes through the server's own reload."""
        self.parts = Parts()
        self.has_graphs = False
        """Whether the server replays captured graphs, which read every tensor at the address that it had."""
        self._model = model
        self._loader = loader
        self._manifest: list[TensorSpec] | None = None
        self._fit = Fit(Trace({}), [])
        self._routes: list[Route] | None = None
        self._places: Places | None = None
        self._copies = Copies.of(model)
        self._lookalikes: Lookalikes | None = None
        self._renews = False

    @property
    def ties(self) -> tuple[tuple[str, str], ...]:
        """Pairs of the accepted tensors that the model holds as one."""
        return self._fit.ties()

    @property
    def spare(self) -> tuple[str, ...]:
        """The accepted tensors that the trainer should leave out of its next manifest."""
        return (*self._fit.preserved, *(spec.name for spec in self._fit.unused))

    @property
    def buffers(self) -> tuple[str, ...]:
        """The accepted tensors that go to buffers."""
        held = dict(self._model.named_buffers(remove_duplicate=False))
        return tuple({copy.name: None for copy in self._fit.trace.copies if copy.parameter in held})

    def ties_output_layer(self, headless: bool = False) -> bool:
        """Whether the output layer is the embedding. `headless` is the answer where this worker holds no such layer."""
        live = live_tensors(self._model)
        heads = {id(live[name]) for name in live if name.endswith("lm_head.weight")}
        others = (id(live[name]) for name in live if not name.endswith("lm_head.weight"))
        return not heads.isdisjoint(others) if heads else headless

    def accept(self, manifest: Sequence[TensorSpec]) -> dict[str, torch.dtype]:
        self._check_writable()
        if list(manifest) != self._manifest or (self._places and self._places.moved()):
            loader = self._loader
            self._fit = fit(self._model, manifest, self.parts, loader.as_created, loader.holds_last_shard)
            self._manifest = list(manifest)
            self._routes = self._places = self.fallback = None
        return {spec.name: spec.dtype for spec in (*self._fit.specs, *self._fit.unused)}

    def check(self) -> None:
        self._check_writable()
        if unused := [spec.name for spec in self._fit.unused]:
            raise MismatchError(f"The server runs no tower for {some(unused)}. Leave those out.")
        self._follow_moves()

    def open(self) -> Sequence[Route] | None:
        self._follow_moves()
        self.torn = True
        self._renew_copies()
        if self.fallback is None and self._routes is None:
            self._prove()  # which overwrites the weights, and so only ever follows `accept`, when a version is dense
            if self.fallback is None:
                self.logger.info("crosscard writes %d tensors straight into the weights", len(self._fit.specs))
            else:
                self.logger.warning(
                    "crosscard sends every version whole, through %s's reload: %s", self.server, self.fallback
                )
        return self._routes

    def load(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        self._copies.forget()
        self._lookalikes = self._lookalikes or Lookalikes(self._model, self.server)
        # A server may rebuild a whole layer to load a part of it.
        written, loader_name, skipped = self._fit.trace.written, self._fit.loader_name, self._fit.skipped
        layers = {name.rpartition(".")[0] for name in written}
        unfed = {name: each for name, each in self._model.named_parameters() if name not in written}
        kept = {name: each.data.clone() for name, each in unfed.items() if self._is_kept(name, layers)}
        try:
            with self._lookalikes.following():
                self._loader.reload((loader_name(name), tensor) for name, tensor in tensors if name not in skipped)
        finally:
            for name, values in kept.items():
                self._model.get_parameter(name).data.copy_(values)
            self._copies.note()

    def _is_kept(self, name: str, layers: set[str]) -> bool:
        return name.rpartition(".")[0] in layers and any(fnmatchcase(name, each) for each in self.parts.preserved)

    def _check_writable(self) -> None:
        if "weights" in self.asleep:
            raise UsageError(f"The server's weights are asleep. {self.wake_advice}, then sync.")
        if self._lookalikes and self._lookalikes.refusal:
            raise MismatchError(self._lookalikes.refusal)
        if self.has_graphs and (made := self._copies.made()):
            raise MismatchError(
                f"The server copied its weights into {some(made)} in a forward pass, and its graphs would go on "
                f"reading those copies. {self.eager_advice}, and they are renewed at each sync."
            )

    def _renew_copies(self) -> None:
        if not self.has_graphs and (made := self._copies.forget()) and not self._renews:
            self._renews = True
            self.logger.info("crosscard has the model make %s again after each sync", some(made))

    def _follow_moves(self) -> None:
        """Keep the routes true where something else has replaced a tensor, as the next version may be a delta."""
        if self._places is None or not self._places.moved():
            return
        if lost := self._places.lost():
            raise MismatchError(
                f"Something other than a sync has replaced the server's {lost!r}. Sync again, which will be dense."
            )
        self._places.carry_over()
        self._keep(self._traced_routes())
        self._copies.forget()
        self._copies.note()

    def _traced_routes(self) -> list[Route]:
        live = live_tensors(self._model)
        return [
            Route(copy.name, copy.source.offset, copy.source.strides, copy.destination.within(live[copy.parameter]))
            for copy in dict.fromkeys(self._fit.trace.copies)
        ]

    def _keep(self, routes: list[Route]) -> None:
        self._routes = routes
        self._places = Places(self._model, {copy.parameter for copy in self._fit.trace.copies})

    def _prove(self) -> None:
        self.fallback = self._loader.obstacle or self._obstacle(live_tensors(self._model))
        if self.fallback is not None:
            return
        routes = self._traced_routes()
        if indirect := next((route for route in routes if not route.direct), None):
            self.fallback = f"the loader repeats values of {indirect.name!r}"
            return
        filled = [route for route in routes if route.destination.numel()]
        names = {route.name for route in filled}
        specs = [spec for spec in self._fit.specs if spec.name in names]
        self.fallback = disprove(self._model, specs, filled, self.load, self.server)
        if self.fallback is None:
            self._keep(routes)

    def _obstacle(self, live: dict[str, torch.Tensor]) -> str | None:
        trace = self._fit.trace
        if computed := trace.transformed | trace.rewritten:
            return f"the loader transforms {min(computed)!r}"
        dtypes = {spec.name: spec.dtype for spec in self._fit.specs}
        for copy in trace.copies:
            held = live.get(copy.parameter)
            if held is None or not same_layout(held, trace.layout[copy.parameter]):
                return f"{self.server} repacks {copy.parameter!r} after loading it"
            if held.device.type != self.device.type:
                return f"{copy.parameter!r} is offloaded to {held.device}"
            if held.dtype != dtypes[copy.name]:
                return f"the loader casts {copy.name!r} to {held.dtype}"
        return None
