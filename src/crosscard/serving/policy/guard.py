"""What a trainer's client does, around each sync, to see that its servers run the same policy."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch

from crosscard.errors import CrosscardError, MismatchError, UsageError
from crosscard.serving.control import ServerControl
from crosscard.serving.policy import check, scoring, settings, ties
from crosscard.serving.policy.names import Names, Rename, renamed
from crosscard.serving.policy.served import ServedModel
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.sender.source import Source, Weights
from crosscard.sync.weights import Survey
from crosscard.text import printable

logger = logging.getLogger("crosscard")

CheckMode = Literal["warn", "raise"] | None

_EARLY = 16
"""The second check comes this soon, as the first often sees a model that has not been trained yet."""
_EVERY = 128
_ADVICE = (
    "Look for a difference in their configs, for a hook, adapter or excluded tensor that the trainer computes with, "
    "and for a copy of the weights that the server keeps."
)
_ADAPTER_ADVICE = (
    "Their bases probably differ: the server loaded another checkpoint, or an earlier sync changed its weights. "
    "Restart it on the trainer's base, or pass lora='merge'."
)


class PolicyGuard:
    """Chooses what is sent, compares the models at each connection, and checks behaviour now and then."""

    def __init__(self, exclude: str | Iterable[str] | None, rename: Rename | None, mode: CheckMode) -> None:
        if mode not in ("warn", "raise", None):
            raise UsageError(f"check is {mode!r:.200}. Give 'warn', 'raise' or None.")
        self.names, self.mode = Names(exclude, rename), mode
        self.model: torch.nn.Module | None = None
        """The model behind the weights being sent, where one is known. Whoever sends a stream may set it."""
        self.scores = True
        """Whether the check may run `model`."""
        self.compares_settings = True
        self.adapter = False
        """Whether an adapter alone is being sent, so that nothing but the check compares the two bases."""
        self.base_noise = 0.0
        """That of the trainer's own base, where it is quantised."""
        self.buffers: frozenset[str] = frozenset()
        self._server_noise = 0.0
        self._syncs = 0
        self._spare: frozenset[str] = frozenset()
        self._ties: ties.Ties = ()
        self._survey: Survey | None = None
        self._narrowed: tuple[Sequence[TensorSpec] | None, list[TensorSpec], ties.Ties] = (None, [], ())
        self._derived: tuple[object, Weights] = (None, {})
        self._excuse: str | None = None

    @property
    def noise(self) -> float:
        """The coarsest server's, as `ServedModel` has it, with that of a base which the servers were not sent."""
        return math.hypot(self._server_noise, self.base_noise if self.adapter else 0.0)

    def let_go(self) -> None:
        """Keep no trainer's tensors alive."""
        self.names.let_go()
        self._derived = (None, {})

    def check_next(self) -> None:
        """Have the next sync checked. With a sharded model, call this on every rank."""
        self._syncs = 0

    def connect(self, served: dict[str, ServedModel | None], specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        """Refuse a server, given by its URL, whose model is not the trainer's. Returns the part of `specs` to send."""
        models = [each or ServedModel() for each in served.values()]
        if self.model is not None:
            for url, each in zip(served, models, strict=True):
                self._compare(scoring.language_model(self.model), url, each)
            if not check.is_sharded_model(self.model):  # whose ranks must count alike, and learn only of failures
                self._syncs = 0
        self._server_noise = max(each.noise for each in models)
        self.buffers = frozenset(name for each in models for name in each.buffers)
        self._ties = sorted({pair for each in models for pair in each.ties})
        self._spare = frozenset.intersection(*(frozenset(each.spare) for each in models))
        self._narrowed, self._derived = (None, [], ()), (None, {})
        return self._narrow(specs)[0]

    def narrow(self, source: Source, specs: Sequence[TensorSpec]) -> tuple[Source, list[TensorSpec]]:
        """The version without what the servers spare. It is refused if it differs where they tie."""
        kept, apart = self._narrow(specs)
        if source.derived is not None and not source.sharded:
            ties.compare_held(source.derived, apart)
            if self._spare:
                if source.derived is not self._derived[0]:
                    spare = self._spare
                    self._derived = source.derived, source.derived.renamed(lambda name: None if name in spare else name)
                source = Source(self._derived[1])
                source.inspect(self._survey, look_ahead=False)
                self._survey = source.survey
        elif source.resident:
            ties.compare_held(source.resident, apart)
            if self._spare:
                source = Source({spec.name: source.resident[spec.name] for spec in kept})
                source.inspect(self._survey, look_ahead=False)
                self._survey = source.survey
        elif self._spare or apart:
            wanted = filter(lambda item: item[0] not in self._spare, source._stream())
            source = Source(ties.compare_passing(wanted, apart))
            source.inspect(None, look_ahead=False)
        return source, kept

    @contextmanager
    def watching(
        self, weights: object, servers: Sequence[ServerControl], settle: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Around a sync of `weights`, on every rank that takes part. If a check is due, it follows `settle`."""
        if isinstance(weights, torch.nn.Module):
            self.model = weights
        try:
            yield
            self._synced(servers, settle)
        except BaseException:
            self._syncs = 0  # so that the next sync is checked
            raise
        finally:
            self.model = None

    def _synced(self, servers: Sequence[ServerControl], settle: Callable[[], None]) -> None:
        self._syncs += 1
        due = self._syncs in (1, _EARLY) or self._syncs % _EVERY == 0
        if not due or self.mode is None or not self.scores or (model := self.model) is None:
            return
        settle()
        try:
            # Whoever holds a server paused, or asleep, wants nothing generated.
            if not check.on_rank_zero(model, lambda: any(server.is_paused() for server in servers)):
                gaps = check.measure(model, servers, self.noise)
                check.on_rank_zero(model, lambda: self._judge(gaps()))
        except CrosscardError as error:
            if self.mode == "raise":
                raise
            if str(error) != self._excuse:
                self._excuse = str(error)
                logger.warning("The server's policy could not be compared with the trainer's. %s", error)

    def gap(self, model: Any, servers: Sequence[ServerControl], ready: Callable[[], None]) -> float:
        """The widest of the servers' mean gaps. `ready` waits for them."""
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"The check runs a model, and was given a {type(model).__name__}. Pass the Module.")
        gaps = check.measure(model, servers, None)

        def widest() -> float:
            ready()
            if paused := next((server.url for server in servers if server.is_paused()), None):
                raise UsageError(f"The server at {paused} is paused, and would not score. Resume it, or sync, first.")
            return float(torch.tensor([each.mean for each in gaps()], dtype=torch.float64).max())

        return check.on_rank_zero(model, widest)

    def complain(self, message: str) -> None:
        """Report a difference in behaviour, as `check` asks."""
        if self.mode == "raise":
            raise MismatchError(message)
        if self.mode == "warn":
            logger.warning("%s", message)

    def _judge(self, gaps: Sequence[check.Gap]) -> float:
        for url, mean, typical, allowed in gaps:
            logger.info("The log-probabilities of %s lie %.2g from the trainer's, on average", url, mean)
            if not typical <= allowed:
                self.complain(
                    f"The server at {url} has the {'adapter' if self.adapter else 'weights'}, but does not run the "
                    f"trainer's policy: their log-probabilities lie {mean:.3g} apart on average, and precision "
                    f"explains {allowed:.2g}. {_ADAPTER_ADVICE if self.adapter else _ADVICE}"
                )
        return 0.0

    def _compare(self, model: Any, url: str, served: ServedModel) -> None:
        if served.tied:
            ties.refuse_untied(model)
        found = settings.differences(settings.of_model(model), served.settings)
        if found and self.mode is not None and self.compares_settings:
            raise MismatchError(
                printable(f"The server at {url} would compute another policy from these weights: {'; '.join(found)}. ")
                + "Give both the same config (vLLM takes --hf-overrides), or accept the difference with check=None."
            )

    def _narrow(self, specs: Sequence[TensorSpec]) -> tuple[list[TensorSpec], ties.Ties]:
        if specs is not self._narrowed[0]:
            kept = renamed(specs, lambda name: None if name in self._spare else name)
            self._narrowed = (specs, kept, ties.undeclared(self._ties, kept))
        return self._narrowed[1:]
