"""Speaks up when a sync is dense, or when TRL's own samples show that the server runs another policy."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from crosscard.policy.adapter import WHOLE_ADAPTER
from crosscard.sync.report import Report
from crosscard.trainer.guard import PolicyGuard

logger = logging.getLogger("crosscard")

_GAP = "sampling/sampling_logp_difference/mean"
_LEAST_GAP = 0.15
_GAP_PER_NOISE = 5
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "top_k": (0, -1),
    "top_p": (1.0,),
    "min_p": (0.0,),
    "repetition_penalty": (1.0,),
    "generation_kwargs": (None,),
    "vllm_structured_outputs_regex": (None,),
    "neftune_noise_alpha": (None,),
}


class Watch:
    """Warns of each thing once, for one connection. `complain` stops its servers, or warns."""

    def __init__(self, guard: PolicyGuard, complain: Callable[[str], None]) -> None:
        self._guard, self._complain = guard, complain
        self._reasons = {"the first sync is dense", WHOLE_ADAPTER}
        self._warned_at = 0.0

    def report(self, report: Report) -> None:
        if report.mode == "dense":
            kind = re.sub(r"\d[\d.,]*", "", report.dense_reason or "")
            level = logging.INFO if kind in self._reasons else logging.WARNING
            logger.log(level, "Version %d was sent dense: %s.", report.version, report.dense_reason)
            self._reasons.add(kind)

    def logs(self, logs: Mapping[str, float], args: Any, model: torch.nn.Module | None) -> None:
        gap, guard = logs.get(_GAP) or 0.0, self._guard
        limit = (_LEAST_GAP + _GAP_PER_NOISE * guard.noise) / min(getattr(args, "temperature", None) or 1.0, 1.0)
        if guard.mode is None or not gap > max(limit, 2 * self._warned_at):
            return
        told = f"The server does not sample from the trainer's policy: {_GAP} is {gap:.3g}, "
        told += f"and precision explains {limit:.2g}."
        # The script's own choices may be the cause, and TRL's importance ratio corrects for those.
        if causes := _causes(args, model) + ["the samples' lag"] * bool(logs.get("crosscard/lag")):
            guard.check_next()
            logger.warning(
                "%s That may be from %s. For top_k, top_p and min_p, start the server with --return-sampling-mask "
                "(vLLM 0.28 or later).",
                told,
                " and ".join(causes),
            )
        else:
            self._complain(f"{told} Look at --logprobs-mode, and at what the trainer's model computes.")
        self._warned_at = gap


def _causes(args: Any, model: torch.nn.Module | None) -> list[str]:
    """What has the trainer score a sample otherwise than a right server does."""
    causes = [name for name, neutral in _NEUTRAL.items() if (getattr(args, name, None) or neutral[0]) not in neutral]
    for module in model.modules() if model else ():
        rates = (module.p,) if isinstance(module, torch.nn.Dropout) else (getattr(module, "attention_dropout", 0),)
        if any(isinstance(rate, float) and rate > 0 for rate in rates):
            return [*causes, "dropout"]
    return causes
