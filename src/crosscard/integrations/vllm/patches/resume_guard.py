"""Keeps a server with incomplete weights paused, whoever asks it to resume. `/wake_up` would, as would `/resume`."""

import functools
import logging
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from crosscard.integrations import patching
from crosscard.integrations.vllm.opt_in import uses_crosscard
from crosscard.integrations.vllm.patches.front_end import pauses_in_front_end

logger = logging.getLogger("vllm.crosscard")


def install() -> None:
    patching.apply("resume-guard", _patch_core, unless=pauses_in_front_end)
    patching.apply("front-end-resume-guard", _patch_front_end, unless=_engine_resumes)


def _engine_resumes() -> bool:
    from vllm.v1.engine.core import EngineCore

    return hasattr(EngineCore, "resume_scheduler")


def _patch_core(module: ModuleType) -> None:
    resume = module.EngineCore.resume_scheduler

    @functools.wraps(resume)
    def resume_scheduler(core: Any) -> None:
        if not uses_crosscard(core.vllm_config) or _whole(core.collective_rpc("crosscard_status")):
            resume(core)

    module.EngineCore.resume_scheduler = resume_scheduler


def _patch_front_end(module: ModuleType) -> None:
    if _engine_resumes():
        raise patching.NotNeeded
    resume = module.AsyncLLM.resume_generation

    @functools.wraps(resume)
    async def resume_generation(engine: Any) -> None:
        if not uses_crosscard(engine.vllm_config) or _whole(await engine.collective_rpc("crosscard_status")):
            await resume(engine)

    module.AsyncLLM.resume_generation = resume_generation


def _whole(statuses: Iterable[Mapping[str, Any]]) -> bool:
    if torn := any(status["torn"] for status in statuses):
        logger.error("crosscard keeps the server paused: a sync failed after its first write. Sync again.")
    return not torn
