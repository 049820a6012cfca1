"""The check of behaviour: the trainer and each server score the same tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from crosscard.errors import CrosscardError, UsageError
from crosscard.serving.control import ServerControl
from crosscard.serving.policy import scoring
from crosscard.sync.report import Report
from crosscard.sync.sender import sharded
from crosscard.sync.weights import device_of, is_sharded

_MARGIN = 3
_KEPT = 0.9


class Gap(NamedTuple):
    """How far one server's log-probabilities lie from the trainer's."""

    url: str
    mean: float
    typical: float
    """The mean without the widest tenth: rounding can send a single token to another expert."""
    allowed: float
    """The most that the two sides' precision explains of `typical`."""


def measure(model: torch.nn.Module, servers: Sequence[ServerControl], noise: float | None) -> Callable[[], list[Gap]]:
    """Score with `model`, as every rank of a sharded one must. What is returned asks the servers."""
    tokens = scoring.tokens_for(model)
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

    def gap(server: ServerControl) -> Gap:
        theirs = torch.tensor(server.score(tokens))
        apart, blur = (own[: len(theirs)] - theirs).abs(), (own - blurred)[: len(theirs)].abs()
        return Gap(server.url, float(apart.mean()), _typical(apart), _MARGIN * _typical(blur))

    return lambda: list(map(gap, servers))


def is_sharded_model(model: torch.nn.Module) -> bool:
    """FSDP2's root holds whole tensors between a forward pass and its backward."""
    return any(map(is_sharded, model.parameters())) or any(hasattr(each, "_get_fsdp_state") for each in model.modules())


def on_rank_zero(model: torch.nn.Module, action: Callable[[], float]) -> float:
    """The result or the error of `action`, which rank 0 alone runs where `model` is sharded."""
    if not is_sharded_model(model):
        return action()
    device = device_of(model.parameters())
    if sharded.is_other_rank():
        return sharded.receive_outcome(device).stages["gap"]
    try:
        result = float(action())
    except Exception as error:
        sharded.broadcast_outcome(error, device)
        raise
    sharded.broadcast_outcome(Report(0, "dense", 0, 0.0, stages={"gap": result}), device)
    return result


def _typical(gaps: torch.Tensor) -> float:
    if not gaps.isfinite().all():
        return float("nan")
    return float(gaps.sort().values[: max(1, int(len(gaps) * _KEPT))].mean())
