"""What a trainer's client does, around each sync, to see that its servers run the same policy."""

import logging
import math
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch

from crosscard.errors import CrosscardError, DeadlineError, MismatchError, PeerLostError, UsageError
from crosscard.policy import settings
from crosscard.policy.served import ServedModel
from crosscard.protocol import ServerControl
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.sender.source import Source, Weights
from crosscard.sync.weights import Survey
from crosscard.text import printable
from crosscard.trainer import check, scoring, ties
from crosscard.trainer.names import Names, Rename, renamed

logger = logging.getLogger("crosscard")

CheckMode = Literal["warn", "raise"] | None

_ADVICE = (
    "Look for a hook, adapter or excluded tensor that the trainer computes with, and for a copy of the weights that "
    "the server keeps."
)
_DECODING_ADVICE = (
    "Only its decoding is off, so look for a kernel that serves single tokens, and try --enforce-eager or another "
    "--dtype."
)


class PolicyGuard:
    """Chooses what is sent, compares the models at each connection, and checks behaviour now and then."""

    def __init__(self, exclude: str | Iterable[str] | None, rename: Rename | None, mode: CheckMode) -> None:
        if mode not in ("warn", "raise", None):
            raise UsageError(f"check is {mode!r:.200}. Give 'warn', 'raise' or None.")
        self.names, self.mode = Names(exclude, rename), mode
        self.model: torch.nn.Module | None = None
        """The model behind the weights being sent, where one is known. Whoever sends a stream may set it."""
        self.config: Any = None
        """Its Hugging Face config, where only that is known."""
        self.scores = True
        """Whether the check may run `model`."""
        self.compares_settings = True
        self.adapter = False
        """Whether an adapter alone is being sent."""
        self.owed_proofs: dict[str, Callable[[], str | None]] = {}
        """For a server, by its URL, that was paused when it connected. Each gives what it finds wrong."""
        self.base_noise = 0.0
        """That of the trainer's own base, where it is quantised."""
        self.buffers: frozenset[str] = frozenset()
        self._server_noise = 0.0
        self._schedule, self._checks = check.Schedule(), 0
        self._ranks: tuple[weakref.ref[torch.nn.Module], check.Ranks] | None = None
        self._spare: frozenset[str] = frozenset()
        self._ties: ties.Ties = ()
        self._survey: Survey | None = None
        self._narrowed: tuple[Sequence[TensorSpec] | None, list[TensorSpec], ties.Ties] = (None, [], ())
        self._derived: tuple[object, Weights] = (None, {})
        self._last_excuse: str | None = None

    @property
    def noise(self) -> float:
        """The coarsest server's, as `ServedModel` has it, with that of a base which the servers were not sent."""
        return math.hypot(self._server_noise, self.base_noise if self.adapter else 0.0)

    def let_go(self) -> None:
        """Keep no trainer's tensors alive."""
        self.names.let_go()
        self._derived = (None, {})

    def check_next(self) -> None:
        """Have the next sync checked."""
        self._schedule.restart()

    def connect(self, served: dict[str, ServedModel | None], specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        """Refuse a server, given by its URL, whose model is not the trainer's. Returns the part of `specs` to send."""
        models = [each or ServedModel() for each in served.values()]
        for url, each in zip(served, models, strict=True):
            self._compare(url, each)
        self.check_next()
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
            self._schedule.count_sync()
            if self.model is not None:
                self.check_if_due(self.model, servers, settle)
        except BaseException:
            self.check_next()
            raise
        finally:
            self.model = None

    def check_if_due(
        self, model: torch.nn.Module, servers: Sequence[ServerControl], settle: Callable[[], None]
    ) -> None:
        """`model` is as it was last sent. With a sharded one, call this on every rank."""
        if self.mode is None or not self.scores or not self.ranks_of(model).first(self._schedule.is_due, bool):
            return
        settle()
        started = time.monotonic()
        try:
            checked = self._check(model, servers)
        except MismatchError:
            raise
        except CrosscardError as error:
            # A server that is lost or busy is no wrong one, and the next sync deals with it.
            if self.mode == "raise" and not isinstance(error, DeadlineError | PeerLostError):
                raise
            self._excuse(str(error))
            checked = True
        if checked:
            self._schedule.charge(started)

    def gap(self, model: Any, servers: Sequence[ServerControl], ready: Callable[[], None]) -> float:
        """The widest of the servers' mean gaps. `ready` waits for them."""
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"The check runs a model, and was given a {type(model).__name__}. Pass the Module.")

        def ask() -> list[check.Answer]:
            ready()
            if paused := next((server.url for server in servers if server.is_paused()), None):
                raise UsageError(f"The server at {paused} is paused, and would not score. Resume it, or sync, first.")
            self._prove(servers)
            return [check.ask(server, model) for server in servers]

        answers = check.Ranks(model).first(ask, list[check.Answer])
        return float(torch.tensor([check.gap_of(model, each, None).mean for each in answers]).double().max())

    def ranks_of(self, model: torch.nn.Module) -> check.Ranks:
        """Finding them takes a walk of the model, which is too slow for every sync."""
        if self._ranks is None or self._ranks[0]() is not model:
            self._ranks = weakref.ref(model), check.Ranks(model)
        return self._ranks[1]

    def complain(self, message: str, servers: Sequence[ServerControl]) -> None:
        """These servers run another policy. Stop them, or warn, as `check` asks."""
        if self.mode == "warn":
            logger.warning("%s", message)
        if self.mode != "raise":
            return
        self.check_next()
        for server in servers:
            try:
                server.halt(message)
            except CrosscardError as failure:
                logger.error("%s could not be stopped, and may go on with the wrong policy. %s", server.url, failure)
        error = MismatchError(f"{message} The server stays paused until a sync succeeds.")
        error.weights_touched = True
        raise error

    def _check(self, model: torch.nn.Module, servers: Sequence[ServerControl]) -> bool:
        """Whether the servers could be asked. Whoever holds one paused, or asleep, wants nothing generated."""
        ranks, noise = self.ranks_of(model), self.noise

        def ask(among: Sequence[int], seed: int) -> dict[int, check.Answer] | None:
            asked = {number: servers[number] for number in among or range(len(servers))}
            if any(server.is_paused() for server in asked.values()):
                return None
            self._prove(servers)
            return {number: check.ask(server, model, seed) for number, server in asked.items()}

        gaps: dict[int, check.Gap] = {}
        for _ in range(2):  # few tokens are asked for, so a failure must show again on others
            self._checks += 1
            answers = ranks.first(partial(ask, list(gaps), self._checks), dict[int, check.Answer] | None)
            if answers is None:
                return False
            gaps = {number: check.gap_of(model, answer, noise) for number, answer in answers.items()}
            if not (failing := ranks.first(partial(self._failing, gaps, servers), list[int])):
                return True
            gaps = {number: gaps[number] for number in failing}
        ranks.first(partial(self._condemn, gaps, servers))
        return True

    def _prove(self, servers: Sequence[ServerControl]) -> None:
        for server in servers:
            if (proof := self.owed_proofs.get(server.url)) and (failure := proof()):
                self.complain(failure, [server])
            self.owed_proofs.pop(server.url, None)

    @staticmethod
    def _failing(gaps: Mapping[int, check.Gap], servers: Sequence[ServerControl]) -> list[int]:
        for number, gap in gaps.items():
            logger.info(
                "The log-probabilities of %s lie %.2g from the trainer's in scoring and %.2g in decoding, and "
                "precision explains %.2g",
                servers[number].url,
                *gap[1:],
            )
        return [number for number, gap in gaps.items() if not gap.passes]

    def _condemn(self, gaps: Mapping[int, check.Gap], servers: Sequence[ServerControl]) -> None:
        number, gap = next(iter(gaps.items()))
        self.complain(
            f"The server at {servers[number].url} has the {'adapter' if self.adapter else 'weights'}, but does not run "
            f"the trainer's policy: the gap between their log-probabilities is {gap.scoring:.3g} in scoring and "
            f"{gap.decoding:.3g} in decoding, and precision explains {gap.allowed:.2g}. "
            + (_DECODING_ADVICE if gap.scoring <= gap.allowed else _ADVICE),
            [servers[number] for number in gaps],
        )

    def _excuse(self, why: str) -> None:
        if why != self._last_excuse:
            self._last_excuse = why
            logger.warning("The server's policy could not be compared with the trainer's. %s", why)

    def _compare(self, url: str, served: ServedModel) -> None:
        model = None if self.model is None else scoring.language_model(self.model)
        if model is None and self.config is None:
            return
        if model is not None and served.tied:
            ties.refuse_untied(model)
        own = settings.settings_of(self.config) if model is None else settings.of_model(model)
        found = settings.differences(own, served.settings)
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
