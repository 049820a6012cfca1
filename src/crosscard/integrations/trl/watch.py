"""Speaks up when a sync is dense, or when TRL's own samples show that the server runs another policy."""

import logging
import re
from collections.abc import Mapping

from crosscard.serving.adapter import WHOLE_ADAPTER
from crosscard.serving.policy.guard import PolicyGuard
from crosscard.sync.report import Report

logger = logging.getLogger("crosscard")

_GAP = "sampling/sampling_logp_difference/mean"
_LEAST_GAP = 0.15
_GAP_PER_NOISE = 5


class Watch:
    """Warns of each thing once, for one connection."""

    def __init__(self, guard: PolicyGuard) -> None:
        self._guard = guard
        self._reasons = {"the first sync is dense", WHOLE_ADAPTER}
        self._warned_at = 0.0

    def report(self, report: Report) -> None:
        if report.mode == "dense":
            kind = re.sub(r"\d[\d.,]*", "", report.dense_reason or "")
            level = logging.INFO if kind in self._reasons else logging.WARNING
            logger.log(level, "Version %d was sent dense: %s.", report.version, report.dense_reason)
            self._reasons.add(kind)

    def logs(self, logs: Mapping[str, float], temperature: float) -> None:
        gap = logs.get(_GAP) or 0.0
        limit = (_LEAST_GAP + _GAP_PER_NOISE * self._guard.noise) / min(temperature or 1.0, 1.0)
        if gap > max(limit, 2 * self._warned_at):
            self._guard.complain(
                f"The server does not sample from the trainer's policy: {_GAP} is {gap:.3g}, and precision explains "
                f"{limit:.2g}. With top_k, top_p or min_p, start the server with --return-sampling-mask (vLLM 0.28 or "
                "later), or sample without them. Otherwise look at --logprobs-mode, dropout and both configs."
                + (" The server holds only the adapter, so its base must be the trainer's." * self._guard.adapter)
            )
            self._warned_at = gap
