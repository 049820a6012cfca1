"""The check of behaviour: a server scores a prompt and goes on from it, and the trainer scores the same tokens."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch

from crosscard.errors import CrosscardError, UsageError
from crosscard.sync.sender import sharded
from crosscard.sync.weights import device_of, is_sharded
from crosscard.trainer import scoring
from crosscard.trainer.server import Server

T = TypeVar("T")

_DECODED = 16
_MARGIN = 3
_KEPT = 0.9
_SHARE_OF_TIME = 0.01
_EARLY = 16
"""This sync is checked however soon it comes, as the first often sees a model that has not been trained yet."""


class Answer(msgspec.Struct, frozen=True):
    """What a server computes for a prompt."""

    prompt: list[int]
    scores: list[float]
    made: list[int]
    """The tokens that it went on with."""
    made_scores: list[float]


class Gap(NamedTuple):
    """How far one server's log-probabilities lie from the trainer's."""

    mean: float
    scoring: float
    """The typical gap over the prompt."""
    decoding: float
    """The same, over the tokens that the server made one at a time."""
    allowed: float
    """The most that the two sides' precision explains of either."""

    @property
    def passes(self) -> bool:
        return self.scoring <= self.allowed and self.decoding <= self.allowed


class Schedule:
    """Has the check run as often as it can within its share of the time."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """Have the next sync checked."""
        self._syncs, self._owed, self._paid_at = 0, True, 0.0

    def count_sync(self) -> None:
        self._syncs += 1
        self._owed |= self._syncs == _EARLY

    def is_due(self) -> bool:
        return self._owed or time.monotonic() >= self._paid_at

    def charge(self, started: float) -> None:
        """A check has run since `started`."""
        self._owed = False
        self._paid_at = max(self._paid_at, started) + (time.monotonic() - started) / _SHARE_OF_TIME


def ask(server: Server, model: torch.nn.Module, seed: int = 0) -> Answer:
    prompt = scoring.tokens_for(model, seed, room=server.status.context - _DECODED)
    return Answer(prompt, server.score(prompt), *server.decode(prompt, _DECODED, seed))


def gap_of(model: torch.nn.Module, answer: Answer, noise: float | None) -> Gap:
    """Score with `model`, as every rank of a sharded one must."""
    tokens = answer.prompt + answer.made
    try:
        own = scoring.score(model, tokens)
        blurred = own if noise is None else scoring.score(model, tokens, noise)
    except CrosscardError:
        raise
    except Exception as error:
        raise UsageError(
            f"The check could not run {type(model).__name__} on {len(tokens)} tokens ({type(error).__name__}: "
            f"{error!s:.200}). Pass the language model itself, or turn the check off with check=None."
        ) from error
    apart, blur = (own - torch.tensor(answer.scores + answer.made_scores)).abs(), (own - blurred).abs()
    scored = len(answer.scores)
    allowed = _MARGIN * max(typical(blur), typical(blur[scored:]))
    return Gap(float(apart.mean()), typical(apart[:scored]), typical(apart[scored:]), allowed)


def typical(gaps: torch.Tensor) -> float:
    """The mean without the widest tenth: rounding can send a single token to another expert."""
    if not gaps.isfinite().all():
        return float("nan")
    return float(gaps.sort().values[: max(1, int(len(gaps) * _KEPT))].mean())


def is_sharded_model(model: torch.nn.Module) -> bool:
    """FSDP2's root holds whole tensors between a forward pass and its backward."""
    return any(map(is_sharded, model.parameters())) or any(hasattr(each, "_get_fsdp_state") for each in model.modules())


class Ranks:
    """The ranks that hold a model: all of them if it is sharded, and else this one alone."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.sharded = is_sharded_model(model)
        self._device = device_of(model.parameters())

    def first(self, action: Callable[[], T], kind: Any = None) -> T:
        """The result, of the type `kind`, or the error of `action`, which only the first rank runs."""
        return sharded.from_rank_zero(action, kind, self._device) if self.sharded else action()

    def any(self, flags: list[bool]) -> list[bool]:
        return sharded.on_any_rank(flags, self._device) if self.sharded else flags
