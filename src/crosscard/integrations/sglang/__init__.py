"""The SGLang plugin. SGLang calls `register` in each of its processes.

A trainer's calls are requests to `/plugin_weight_update`, which SGLang opens only to its admin key. On a server with
no such key, the plugin imports nothing more and changes nothing.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import wrapt

from crosscard.integrations.patching import Patch
from crosscard.integrations.watched import watched

HANDLER = "crosscard"
"""What a trainer names, and the front end answers."""
WORKER_HANDLER = "crosscard.worker"
"""What the agent names, and the schedulers answer."""
OURS = "_crosscard"
"""The attribute that holds the front end's `Engine`, and a scheduler's `Rank`."""

_TOUCH_WEIGHTS = (
    *(f"update_weights_from_{source}" for source in ("disk", "distributed", "tensor", "ipc")),
    *("begin_weight_update", "end_weight_update", "check_weights"),
    *("release_memory_occupation", "resume_memory_occupation"),
)

FRONT_END = Patch(
    "sglang-front-end",
    "sglang",
    ("sglang.srt.managers.tokenizer_manager",),
    "The agent commits each version, notices other updates, and refuses to resume while the weights are incomplete.",
    "1.0.1",
    "refuse",
    needs=tuple(
        f"TokenizerManager.{name}"
        for name in ("pause_generation", "abort_request", "is_pause", "update_weight_version", *_TOUCH_WEIGHTS)
    ),
)
SCHEDULER = Patch(
    "sglang-scheduler",
    "sglang",
    ("sglang.srt.managers.scheduler",),
    "Each rank takes calls outside an update session, and stays paused while any rank's weights are incomplete.",
    "1.0.1",
    "refuse",
    needs=("Scheduler.flush_cache",),
)
ROUTES = Patch(
    "sglang-routes",
    "sglang",
    ("sglang.srt.entrypoints.http_server",),
    "No request may pass a server that is behind, and a reply must be able to name its versions.",
    "1.0.1",
    "refuse",
    needs=("app.user_middleware", "get_global_state"),
)


def register() -> None:
    for patch in FRONT_END, SCHEDULER, ROUTES:
        patch.apply()


def _engine_of(manager: Any) -> Any:
    from crosscard.integrations.sglang.front_end import SGLangEngine

    if OURS not in vars(manager):
        vars(manager)[OURS] = SGLangEngine(manager)
    return vars(manager)[OURS]


@FRONT_END.wraps("TokenizerManager.plugin_weight_update")
async def _answer(update: Callable[..., Any], manager: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    if obj.handler != HANDLER:
        return await watched(OURS, update, manager, (obj, *args), kwargs)
    return await _engine_of(manager).reply(obj.payload)


@FRONT_END.wraps("TokenizerManager.continue_generation")
async def _continue_generation(resume: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
    engine = vars(manager).get(OURS)
    if engine and not await asyncio.to_thread(engine.run, partial(engine.agent.may_resume, awake=False)):
        # The route's own way to refuse: it answers 400, with this text.
        raise ValueError("crosscard keeps the server paused: a sync failed after its first write, or its check.")
    return await resume(*args, **kwargs)


@FRONT_END.wraps("TokenizerManager.generate_request")
def _generate_request(generate: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
    replies = generate(*args, **kwargs)
    return engine.stamping(replies) if (engine := vars(manager).get(OURS)) else replies


@FRONT_END.changes
def _watch_updates(module: ModuleType) -> None:
    for name in _TOUCH_WEIGHTS:
        wrapt.wrap_function_wrapper(module.TokenizerManager, name, partial(watched, OURS))


@SCHEDULER.wraps("SchedulerWeightUpdaterManager.plugin_weight_update")
def _answer_as_rank(update: Callable[[Any], Any], updater: Any, request: Any) -> Any:
    if request.handler != WORKER_HANDLER:
        return update(request)
    from crosscard.integrations.sglang.worker import Rank

    if OURS not in vars(updater.scheduler):
        vars(updater.scheduler)[OURS] = Rank(updater)
    return vars(updater.scheduler)[OURS].answer(request.payload)


@SCHEDULER.wraps("Scheduler.continue_generation")
def _continue_as_rank(resume: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    # A resume that came during the failed write has already passed the front end.
    return None if (rank := vars(scheduler).get(OURS)) and rank.any_torn else resume(*args, **kwargs)


@ROUTES.changes
def _add_gate(module: ModuleType) -> None:
    from starlette.middleware import Middleware  # type: ignore[import-not-found,unused-ignore]

    def gated(app: Any) -> Any:
        async def serve(scope: Any, receive: Any, send: Any) -> None:
            if scope["type"] != "http" or not module.get_serving().admin_api_key:
                return await app(scope, receive, send)  # type: ignore[no-any-return]
            await _engine_of(module.get_global_state().tokenizer_manager).serve(scope, receive, send, app)

        return serve

    module.app.user_middleware.append(Middleware(gated))  # last is innermost, behind the check of the keys
