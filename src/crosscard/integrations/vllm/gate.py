"""Keeps a server with incomplete weights paused, whoever asks it to resume. `/wake_up` would, as would `/resume`."""

import functools
import logging
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from crosscard.integrations.vllm.after_import import after_import
from crosscard.integrations.vllm.opt_in import uses_crosscard

logger = logging.getLogger("vllm.crosscard")


@functools.cache
def install() -> None:
    after_import("vllm.v1.engine.core", _patch_core)
    after_import("vllm.v1.engine.async_llm", _patch_front_end)


def _patch_core(module: ModuleType) -> None:
    resume = getattr(module.EngineCore, "resume_scheduler", None)
    if resume is None:
        return

    @functools.wraps(resume)
    def resume_scheduler(core: Any) -> None:
        if not uses_crosscard(core.vllm_config) or _whole(core.collective_rpc("crosscard_status")):
            resume(core)

    module.EngineCore.resume_scheduler = resume_scheduler


def _patch_front_end(module: ModuleType) -> None:
    """For an older vLLM, which pauses there."""
    from vllm.v1.engine.core import EngineCore

    resume = getattr(module.AsyncLLM, "resume_generation", None)
    if resume is None or hasattr(EngineCore, "resume_scheduler"):
        return

    @functools.wraps(resume)
    async def resume_generation(engine: Any) -> None:
        if not uses_crosscard(engine.vllm_config) or _whole(await engine.collective_rpc("crosscard_status")):
            await resume(engine)

    module.AsyncLLM.resume_generation = resume_generation


def _whole(statuses: Iterable[Mapping[str, Any]]) -> bool:
    if torn := any(status["torn"] for status in statuses):
        logger.error("crosscard keeps the server paused: a sync failed after its first write. Sync again.")
    return not torn
