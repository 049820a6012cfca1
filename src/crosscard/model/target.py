"""A server worker's model, as something that a receiver writes into."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from fnmatch import fnmatchcase
from typing import Protocol, cast, runtime_checkable

import torch

from crosscard.errors import CrosscardError, MismatchError, UsageError
from crosscard.model.coded import Quantiser, candidate
from crosscard.model.copies import Copies, Lookalikes
from crosscard.model.fit import Fit, Parts, fit
from crosscard.model.places import Places, live_tensors, plain_name
from crosscard.model.plan import Plan, Planner
from crosscard.model.proof import spoil
from crosscard.model.trace import Trace
from crosscard.sync.format.coding import Coding
from crosscard.sync.format.manifest import TensorSpec, some
from crosscard.sync.format.route import Route
from crosscard.sync.receiver.target import Group, Split, Target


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


@runtime_checkable
class LayerLoader(Protocol):
    """A `Loader` that has this too falls back by layer. Any other falls back for its whole model."""

    def reload_layers(self, layers: Sequence[torch.nn.Module], tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        """`reload`, for these modules alone, without their children. `tensors` are all that feed them."""


@runtime_checkable
class LockstepLoader(Protocol):
    """A `LayerLoader` needs this too if its workers wait for each other as they load, as for a shared scale."""

    def least(self, value: int) -> int:
        """The smallest `value` among those workers, all of which call this."""


class ModelTarget(Target):
    """Writes into a model through proved routes, and the rest through its loader. Subclass it to name your server."""

    server = "the server"
    """What messages call the server."""
    wake_advice = "Wake them"
    eager_advice = "Start it without graphs"
    logger = logging.getLogger("crosscard")
    follows_moves = True

    def __init__(self, model: torch.nn.Module, device: torch.device, loader: Loader) -> None:
        self.device = device
        self.asleep: set[str] = set()
        """Tags for the memory that the server has given up. With "weights" among them, a sync is refused."""
        self.torn = False
        """Whether a version was opened and not verified."""
        self.fallback: str | None = None
        """Why tensors go through the server's own reload: the first reason, where there are several."""
        self.parts = Parts()
        self.has_graphs = False
        """Whether the server replays captured graphs, which read every tensor at the address that it had."""
        self._model = model
        self._loader = loader
        self._lockstep = loader if isinstance(loader, LockstepLoader) else None
        self._manifest: tuple[list[TensorSpec], bool] | None = None
        self._reload_acts = False
        self._inert: str | None = None
        self._fit = Fit(Trace({}), [])
        self._kept: list[str] = []
        self._plan: Plan | None = None
        self._split: Split | None = None
        self._layers_of: dict[str, tuple[str, ...]] = {}
        self._places: Places | None = None
        self._copies = Copies.of(model)
        self._lookalikes: Lookalikes | None = None
        self._renews = False
        self._checked = False
        self._undisturbed: Callable[[], bool] | None = None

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
        held = {plain_name(name) for name, _ in self._model.named_buffers(remove_duplicate=False)}
        return tuple({copy.name: None for copy in self._fit.trace.copies if copy.parameter in held})

    def weights(self) -> list[torch.Tensor]:
        """The live tensors that a sync writes."""
        written = self._fit.trace.written
        tensors = {id(each): each for name, each in live_tensors(self._model).items() if name in written}
        return list((tensors | {id(each): each for each in self._model.parameters()}).values())

    def ties_output_layer(self, headless: bool = False) -> bool:
        """Whether the output layer is the embedding. `headless` is the answer where this worker holds no such layer."""
        live = live_tensors(self._model)
        heads = {id(live[name]) for name in live if name.endswith("lm_head.weight")}
        others = (id(live[name]) for name in live if not name.endswith("lm_head.weight"))
        return not heads.isdisjoint(others) if heads else headless

    def accept(self, manifest: Sequence[TensorSpec], whole: bool = True) -> dict[str, torch.dtype]:
        """Unless it is to be `whole`, the manifest may leave layers out, which then stay as they are."""
        self._undisturbed = None
        self._check_writable()
        if (list(manifest), whole) != self._manifest or (self._places and self._places.moved()):
            loader = self._loader
            self._fit = fit(self._model, manifest, self.parts, loader.as_created, loader.holds_last_shard, whole)
            self._refuse_half_layers()
            self._manifest, self._reload_acts = (list(manifest), whole), False
            self._kept = [name for name, _ in self._model.named_parameters() if self._is_kept(plain_name(name))]
            self._plan = self._split = self._places = self.fallback = None
        return {spec.name: spec.dtype for spec in (*self._fit.specs, *self._fit.unused)}

    def check(self) -> None:
        undisturbed, self._undisturbed = self._undisturbed, None
        if undisturbed and undisturbed():
            self.check_awake()
        else:
            self._inspect()
        self._checked = True

    def check_ahead(self, undisturbed: Callable[[], bool]) -> None:
        """Do the next `check`'s work before the pause, on the model's thread. It counts while `undisturbed()`."""
        self._undisturbed = None
        with suppress(CrosscardError):  # which `check` will raise
            self._inspect()
            self._undisturbed = undisturbed

    def check_awake(self) -> None:
        """The part of `check` that must come before anything touches the server's memory."""
        if "weights" in self.asleep:
            raise UsageError(f"The server's weights are asleep. {self.wake_advice}, then sync.")

    def open(self) -> Sequence[Route] | None:
        if not self._checked:  # each look at the whole model lengthens the pause
            self._follow_moves()
        self._checked, self.torn = False, True
        self._renew_copies()
        if self.fallback is None and self._split is None:
            self._prove()  # which overwrites the weights, and so only ever follows `accept`, when a version is dense
        return self._split.routes if self._split and not (self._split.groups or self._split.coding) else None

    def split(self) -> Split | None:
        return self._split

    def load(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        self._copies.forget()
        self._lookalikes = self._lookalikes or Lookalikes(self._model, self.server)
        try:
            with self._preserving(), self._lookalikes.following(), self._proving_reload():
                self._loader.reload(self._fit.as_loaded(tensors))
        finally:
            self._copies.note()
        if self._plan and self._places and self._places.moved():
            self._keep(self._plan)

    def load_groups(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._load_layers([layer for name in tensors for layer in self._layers_of.get(name, ())], tensors)
        if self._places and self._places.moved():  # by the loader, which is proved to leave routed tensors alone
            self._note_places()

    def coding(self, offered: Sequence[Coding]) -> Coding | None:
        """Before its own proof, a worker takes what one just like it has proved. So a restart keeps the image."""
        if self._plan or self.fallback or not (offered and self._quantiser):
            return self._plan.coding if self._plan else None
        own = candidate(self._fit, live_tensors(self._model), self._quantiser)
        return next((each for each in offered if own and (each.kernel, each.dtype) == (own.kernel, own.dtype)), None)

    def quantise(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return cast(Quantiser, self._loader).quantise(values)

    @property
    def _quantiser(self) -> Quantiser | None:
        whole = self._manifest is not None and self._manifest[1]
        return self._loader if whole and isinstance(self._loader, Quantiser) else None

    def least(self, value: int) -> int:
        return self._lockstep.least(value) if self._lockstep else value

    def _load_layers(self, names: Sequence[str], tensors: Mapping[str, torch.Tensor]) -> None:
        layers = [self._model.get_submodule(name) for name in names]
        try:
            with self._preserving():
                cast(LayerLoader, self._loader).reload_layers(layers, self._fit.as_loaded(tensors.items()))
        finally:
            self._copies.note_layers(layers)

    @contextmanager
    def _proving_reload(self) -> Iterator[None]:
        """Around the first load of a manifest: refuse a loader that says nothing and drops a tensor."""
        if self._reload_acts:
            yield
            return
        left_alone = spoil(self._model, self._fit.trace)
        yield
        dropped = left_alone()
        if not self.least(int(not dropped)):
            self._inert = (
                f"The server would compute another policy from these weights: {self.server}'s own reload does not "
                f"write {some(dropped) if dropped else 'all of another worker'}, and there is no other way into them. "
                "Restart the server. To train this model, send an adapter for its other layers (--enable-lora)."
            )
            raise MismatchError(self._inert, finding="sync-policy-mismatch")
        self._reload_acts = True

    @contextmanager
    def _preserving(self) -> Iterator[None]:
        """A server may rebuild a whole layer to load a part of it."""
        kept = {name: self._model.get_parameter(name).data.clone() for name in self._kept}
        try:
            yield
        finally:
            for name, values in kept.items():
                self._model.get_parameter(name).data.copy_(values)

    def _refuse_half_layers(self) -> None:
        """A load rebuilds each layer that it touches."""
        touched = {name.rpartition(".")[0] for name in self._fit.trace.written}
        if halves := [name for name in self._fit.unfed if name.rpartition(".")[0] in touched]:
            self._manifest = None
            raise MismatchError(
                f"No tensor from the trainer feeds the server's {some(halves)}. Check `exclude`.",
                finding="sync-name-mismatch",
            )

    def _is_kept(self, name: str) -> bool:
        written, layer = self._fit.trace.written, name.rpartition(".")[0]
        preserved = name not in written and any(fnmatchcase(name, each) for each in self.parts.preserved)
        return preserved and any(other.rpartition(".")[0] == layer for other in written)

    def _inspect(self) -> None:
        self._check_writable()
        if unused := [spec.name for spec in self._fit.unused]:
            raise MismatchError(f"The server runs no tower for {some(unused)}. Leave those out.")
        self._follow_moves()

    def _check_writable(self) -> None:
        self.check_awake()
        if refusal := self._inert or (self._lookalikes and self._lookalikes.refusal):
            raise MismatchError(refusal, finding="sync-policy-mismatch")
        if self.has_graphs and (made := self._copies.made()):
            raise MismatchError(
                f"The server copied its weights into {some(made)} in a forward pass, and its graphs would go on "
                f"reading those copies. {self.eager_advice}, and they are renewed at each sync.",
                finding="sync-policy-mismatch",
            )

    def _renew_copies(self) -> None:
        if not self.has_graphs and (made := self._copies.forget()) and not self._renews:
            self._renews = True
            self.logger.info("crosscard has the model make %s again after each sync", some(made))

    def _follow_moves(self) -> None:
        """Keep the routes true where something else has replaced a tensor, as the next version may be a delta."""
        if self._plan is None or self._places is None or not self._places.moved():
            return
        if lost := self._places.lost():
            raise MismatchError(
                f"Something other than a sync has replaced the server's {lost!r}. Sync again, which will be dense."
            )
        self._places.carry_over()
        self._keep(self._plan)
        self._copies.forget()
        self._copies.note()

    def _keep(self, plan: Plan) -> None:
        groups = [Group(group.names, group.reason) for group in plan.groups]
        self._plan, self._split = plan, Split(plan.routes(live_tensors(self._model)), groups, plan.coding)
        self._layers_of = {group.names[0]: group.layers for group in plan.groups}
        self._note_places()

    def _note_places(self) -> None:
        self._places = Places(self._model, self._fit.trace.written.keys() & live_tensors(self._model).keys())

    def _prove(self) -> None:
        load_layers = self._load_layers if isinstance(self._loader, LayerLoader) else None
        loads = self.load, load_layers, self.least, self._quantiser
        plan = self._loader.obstacle or Planner(self._model, self.device, self._fit, self.server, *loads).plan()
        if isinstance(plan, str):
            self.fallback = plan
            self.logger.warning("crosscard sends every version whole, through %s's reload: %s", self.server, plan)
            return
        self._keep(plan)
        self._copies.note()
        loaded = [name for group in plan.groups for name in group.names]
        self.logger.info("crosscard writes %d tensors straight into the weights", len(self._fit.specs) - len(loaded))
        if plan.coding:
            self.logger.info("crosscard writes %d quantised layers as their codes", len(plan.coding.layers))
        if loaded:
            self.fallback = plan.groups[0].reason
            self.logger.info("crosscard has %s reload %s on a change: %s", self.server, some(loaded), self.fallback)
