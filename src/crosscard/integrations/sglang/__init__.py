"""The SGLang plugin. SGLang calls `register` in each of its processes.

A trainer's calls are requests to `/plugin_weight_update`, which SGLang opens only to its admin key. Until one comes,
the plugin imports nothing more and changes nothing.
"""

import functools
from types import ModuleType
from typing import Any

from crosscard.integrations import patching

HANDLER = "crosscard"
"""What a trainer names, and the front end answers."""
WORKER_HANDLER = "crosscard.worker"
"""What the front end names, and the schedulers answer."""


def register() -> None:
    patching.apply("sglang-front-end", _patch_front_end)
    patching.apply("sglang-scheduler", _patch_scheduler)


def _patch_front_end(module: ModuleType) -> None:
    kind = module.TokenizerManager
    update, resume = kind.plugin_weight_update, kind.continue_generation

    @functools.wraps(update)
    async def plugin_weight_update(manager: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
        if obj.handler != HANDLER:
            return await update(manager, obj, *args, **kwargs)
        from crosscard.integrations.sglang.front_end import FrontEnd

        if "_crosscard" not in vars(manager):
            manager._crosscard = FrontEnd(manager)
        return await manager._crosscard.answer(obj.payload)

    @functools.wraps(resume)
    async def continue_generation(manager: Any, *args: Any, **kwargs: Any) -> Any:
        if (ours := vars(manager).get("_crosscard")) and ours.torn:
            # The route's own way to refuse: it answers 400, with this text.
            raise ValueError("crosscard keeps the server paused: a sync failed after its first write, or its check.")
        return await resume(manager, *args, **kwargs)

    kind.plugin_weight_update, kind.continue_generation = plugin_weight_update, continue_generation


def _patch_scheduler(module: ModuleType) -> None:
    update, resume = module.SchedulerWeightUpdaterManager.plugin_weight_update, module.Scheduler.continue_generation

    @functools.wraps(update)
    def plugin_weight_update(updater: Any, request: Any) -> Any:
        if request.handler != WORKER_HANDLER:
            return update(updater, request)
        from crosscard.integrations.sglang.worker import Rank

        if "_crosscard" not in vars(updater.scheduler):
            updater.scheduler._crosscard = Rank(updater)
        return updater.scheduler._crosscard.answer(request.payload)

    @functools.wraps(resume)
    def continue_generation(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        # A resume that came during the failed write has already passed the front end.
        if (ours := vars(scheduler).get("_crosscard")) and ours.any_torn:
            return None
        return resume(scheduler, *args, **kwargs)

    module.SchedulerWeightUpdaterManager.plugin_weight_update = plugin_weight_update
    module.Scheduler.continue_generation = continue_generation
