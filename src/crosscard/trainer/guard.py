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
from crosscard.protocol import Halt, Inspect
from crosscard.text import printable
from crosscard.trainer import check, scoring, ties
from crosscard.trainer.member import Member
from crosscard.trainer.names import Names, Rename

logger = logging.getLogger("crosscard")

CheckMode = Literal["warn", "raise"] | None
Members = Sequence[Member[Any]]

_ADVICE = (
    "Look for a hook, adapter or excluded tensor that the trainer computes with, and for a copy of the weights that "
    "the server keeps."
)
_DECODING_ADVICE = (
    "Only its decoding is off, so look for a kernel that serves single tokens, and try --enforce-eager or another "
    "--dtype."
)


class PolicyGuard:
    """Names what is sent, compares the models at each connection, and checks behaviour now and then."""

    def __init__(
        self, exclude: str | Iterable[str] | None, rename: Rename | None, mode: CheckMode, timeout: float = 60
    ) -> None:
        if mode not in ("warn", "raise", None):
            raise UsageError(f"check is {mode!r:.200}. Give 'warn', 'raise' or None.")
        self.names, self.mode, self._timeout = Names(exclude, rename), mode, timeout
        self.model: torch.nn.Module | None = None
        """The model behind the weights being sent, where one is known. Whoever sends a stream may set it."""
        self.config: Any = None
        """Its Hugging Face config, where only that is known."""
        self.scores = True
        """Whether the check may run `model`."""
        self.compares_settings = True
        self.vet: Callable[[Any, ServedModel], None] = lambda server, served: None
        """May refuse a server, once it has said what it holds and before any write."""
        self.adapter = False
        """Whether an adapter alone is being sent."""
        self.owed_proofs: dict[str, Callable[[], str | None]] = {}
        """For a server, by its URL, that was paused when it connected. Each gives what it finds wrong."""
        self.base_noise = 0.0
        """That of the trainer's own base, where it is quantised."""
        self._server_noise = 0.0
        self._schedule, self._checks = check.Schedule(), 0
        self._ranks: tuple[weakref.ref[torch.nn.Module], check.Ranks] | None = None
        self._settings: dict[str, Any] | None = None
        """The trainer's, kept for a server that comes between two syncs."""
        self._last_excuse: str | None = None

    @property
    def noise(self) -> float:
        """The coarsest server's, as `ServedModel` has it, with that of a base which the servers were not sent."""
        return math.hypot(self._server_noise, self.base_noise if self.adapter else 0.0)

    def let_go(self) -> None:
        """Keep no trainer's tensors alive."""
        self.names.let_go()

    def check_next(self) -> None:
        """Have the next sync checked."""
        self._schedule.restart()

    def connect(self, served: Mapping[Member[Any], ServedModel]) -> None:
        """Refuse a server whose model is not the trainer's."""
        for member, each in served.items():
            self.vet(member.server, each)
            self._compare(member.url, each)
        self.check_next()
        self._server_noise = max(each.noise for each in served.values())

    @contextmanager
    def watching(
        self, weights: object, current: Callable[[], Members], settle: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Around a sync of `weights`, on every rank that takes part. If a check is due, it follows `settle`."""
        if isinstance(weights, torch.nn.Module):
            self.model = weights
        elif self.model is None:
            self._settings = None
        try:
            yield
            self._schedule.count_sync()
            if self.model is not None:
                self._check_if_due(self.model, current, settle)
        except BaseException:
            self.check_next()
            raise
        finally:
            self.model = None

    def _check_if_due(self, model: torch.nn.Module, current: Callable[[], Members], settle: Callable[[], None]) -> None:
        """`model` is as it was last sent. With a sharded one, call this on every rank."""
        if self.mode is None or not self.scores or not self.ranks_of(model).first(self._schedule.is_due, bool):
            return
        settle()
        started = time.monotonic()
        try:
            checked = self._check(model, current())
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

    def gap(self, model: Any, ready: Callable[[], Members]) -> float:
        """The widest of the servers' mean gaps. `ready` waits for them, and gives them."""
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"The check runs a model, and was given a {type(model).__name__}. Pass the Module.")

        def ask() -> list[check.Answer]:
            servers = ready()
            if paused := next((server.url for server in servers if _is_paused(server)), None):
                raise UsageError(f"The server at {paused} is paused, and would not score. Resume it, or sync, first.")
            self._prove(servers)
            return [check.ask(server.server, model) for server in servers]

        answers = check.Ranks(model).first(ask, list[check.Answer])
        return float(torch.tensor([check.gap_of(model, each, None).mean for each in answers]).double().max())

    def ranks_of(self, model: torch.nn.Module) -> check.Ranks:
        """Finding them takes a walk of the model, which is too slow for every sync."""
        if self._ranks is None or self._ranks[0]() is not model:
            self._ranks = weakref.ref(model), check.Ranks(model)
        return self._ranks[1]

    def complain(self, message: str, servers: Members) -> None:
        """These servers run another policy. Stop them, or warn, as `check` asks."""
        if self.mode == "warn":
            logger.warning("%s", message)
        if self.mode != "raise":
            return
        self.check_next()
        for server in servers:
            try:
                server.ask(Halt(message, self._timeout), "stop")
            except CrosscardError as failure:
                logger.error("%s could not be stopped, and may go on with the wrong policy. %s", server.url, failure)
        error = MismatchError(
            f"{message} The server stays paused until a sync succeeds.", finding="sync-policy-mismatch"
        )
        error.weights_touched = True
        raise error

    def _check(self, model: torch.nn.Module, servers: Members) -> bool:
        """Whether the servers could be asked. Whoever holds one paused, or asleep, wants nothing generated."""
        ranks, noise = self.ranks_of(model), self.noise

        def ask(among: Sequence[int], seed: int) -> dict[int, check.Answer] | None:
            asked = {number: servers[number] for number in among or range(len(servers))}
            if any(_is_paused(server) for server in asked.values()):
                return None
            self._prove(servers)
            return {number: check.ask(server.server, model, seed) for number, server in asked.items()}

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

    def _prove(self, servers: Members) -> None:
        for server in servers:
            if (proof := self.owed_proofs.get(server.url)) and (failure := proof()):
                self.complain(failure, [server])
            self.owed_proofs.pop(server.url, None)

    @staticmethod
    def _failing(gaps: Mapping[int, check.Gap], servers: Members) -> list[int]:
        for number, gap in gaps.items():
            logger.info(
                "The log-probabilities of %s lie %.2g from the trainer's in scoring and %.2g in decoding, and "
                "precision explains %.2g",
                servers[number].url,
                *gap[1:],
            )
        return [number for number, gap in gaps.items() if not gap.passes]

    def _condemn(self, gaps: Mapping[int, check.Gap], servers: Members) -> None:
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
        if model is not None and served.tied:
            ties.refuse_untied(model)
        if model is not None or self.config is not None:
            self._settings = settings.settings_of(self.config) if model is None else settings.of_model(model)
        if self._settings is None:
            return
        found = settings.differences(self._settings, served.settings)
        if found and self.mode is not None and self.compares_settings:
            raise MismatchError(
                printable(f"The server at {url} would compute another policy from these weights: {'; '.join(found)}. ")
                + "Give both the same config (vLLM takes --hf-overrides), or accept the difference with check=None.",
                finding="sync-policy-mismatch",
            )


def _is_paused(member: Member[Any]) -> bool:
    return bool(member.server.ask(Inspect()).status.paused)
