"""Keeps a server paused while its weights are incomplete or its memory sleeps, whoever asks it to resume.

`/resume` checks neither. In older releases, such as 0.21, nor does a `/wake_up` of the weights alone.
"""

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
        statuses = core.collective_rpc("crosscard_status") if uses_crosscard(core.vllm_config) else []
        if _whole(statuses) and _awake(statuses):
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


def _awake(statuses: Iterable[Mapping[str, Any]]) -> bool:
    """For an engine alone: waking the last of its memory resumes it, whereas a front end would stay paused."""
    if asleep := sorted({tag for status in statuses for tag in status["asleep"]}):
        logger.info("crosscard keeps the server paused until /wake_up has woken its %s", " and ".join(asleep))
    return not asleep


def _whole(statuses: Iterable[Mapping[str, Any]]) -> bool:
    if torn := any(status["torn"] for status in statuses):
        logger.error(
            "crosscard keeps the server paused: a sync failed after its first write, or its check. Sync again."
        )
    return not torn
