"""Keeps a server with incomplete weights paused, whoever asks it to resume. `/wake_up` would, as would `/resume`."""

import functools
import logging
from types import ModuleType
from typing import Any

from crosscard.integrations.vllm import BACKEND
from crosscard.integrations.vllm.after_import import after_import

logger = logging.getLogger("vllm.crosscard")


@functools.cache
def install() -> None:
    after_import("vllm.v1.engine.core", _patch)


def _patch(module: ModuleType) -> None:
    resume = getattr(module.EngineCore, "resume_scheduler", None)
    if resume is None:  # an older vLLM pauses in its front end
        return

    @functools.wraps(resume)
    def resume_scheduler(core: Any) -> None:
        uses_backend = getattr(core.vllm_config.weight_transfer_config, "backend", None) == BACKEND
        if uses_backend and any(status["torn"] for status in core.collective_rpc("crosscard_status")):
            logger.error("crosscard keeps the server paused: a sync failed after its first write. Sync again.")
        else:
            resume(core)

    module.EngineCore.resume_scheduler = resume_scheduler
