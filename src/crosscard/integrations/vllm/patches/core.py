"""Puts an agent into each engine, and lets it see whatever else resumes the engine or calls its workers."""

import asyncio
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import wrapt

from crosscard.integrations.patching import Patch
from crosscard.integrations.vllm.opt_in import pauses_in_front_end, uses_crosscard

ENGINE = "_crosscard_engine"
"""The attribute that holds our `Engine`."""
AGENT_CALL = "crosscard_agent"
"""The engine's method that a front end calls."""
TURN = object()
"""In place of a kind of request, for work that the engine's thread is to do."""

COMMIT = Patch(
    "commit",
    "vllm",
    ("vllm.v1.engine.core",),
    "An agent in each engine pauses, writes and resumes it, and notices whatever else changes its weights.",
    "0.21 to 0.36",
    "refuse",
    needs=(
        *(f"EngineCore.{name}" for name in ("pause_scheduler", "is_scheduler_paused", "resume_scheduler")),
        *(f"EngineCore.{name}" for name in ("reset_prefix_cache", "reset_encoder_cache")),
        *(f"EngineCoreProc.{name}" for name in ("has_work", "_send_abort_outputs")),
    ),
    unless=pauses_in_front_end,
)
RESUME_GUARD = Patch(
    "resume-guard",
    "vllm",
    ("vllm.v1.engine.core",),
    "A server whose weights are incomplete, or whose memory sleeps, must stay paused, whoever resumes it.",
    "0.21 to 0.36",
    "refuse",
    unless=pauses_in_front_end,
)
FRONT_END = Patch(
    "front-end-resume-guard",
    "vllm",
    ("vllm.v1.engine.async_llm",),
    "A server that pauses in its front end has its agent there, and must also stay paused while it is incomplete.",
    "0.14",
    "refuse",
    needs=("AsyncLLM.pause_generation", "AsyncLLM.reset_prefix_cache"),
    unless=lambda module: not pauses_in_front_end(),
)


def _engine_of(core: Any) -> Any:
    from crosscard.integrations.vllm.engine import CoreEngine

    return CoreEngine.of(core)


@COMMIT.changes
def _take_calls(module: ModuleType) -> None:
    def answer(core: Any, call: bytes, name: str, address: str | None, token: str | None) -> Any:
        if ENGINE not in vars(core):
            _answer_at_once(core)
        return _engine_of(core).answer(call, name, address, token)

    setattr(module.EngineCoreProc, AGENT_CALL, answer)


def _answer_at_once(core: Any) -> None:
    """Have the thread that reads the socket answer for the agent. Each request asks, and must not wait for a step."""
    queue, utility = core.input_queue.put_nowait, _request_kinds().UTILITY

    def put_nowait(item: tuple[Any, Any]) -> None:
        if item[0] is utility and item[1][2] == AGENT_CALL:
            core._handle_client_request(*item)
        else:
            queue(item)

    core.input_queue.put_nowait = put_nowait


def _request_kinds() -> Any:
    from vllm.v1.engine import EngineCoreRequestType

    return EngineCoreRequestType


@COMMIT.wraps("EngineCoreProc._handle_client_request")
def _handle_client_request(handle: Callable[..., Any], core: Any, kind: Any, request: Any) -> Any:
    if kind is TURN:
        return request()
    if (engine := vars(core).get(ENGINE)) and not (kind.name == "UTILITY" and request[2] == AGENT_CALL):
        engine.turns += 1
    return handle(kind, request)


@COMMIT.wraps("EngineCore.collective_rpc")
@COMMIT.wraps("EngineCore.sleep")
@COMMIT.wraps("EngineCore.wake_up")
def _watched(call: Callable[..., Any], core: Any, *args: Any, **kwargs: Any) -> Any:
    if (engine := vars(core).get(ENGINE)) is None:
        return call(*args, **kwargs)
    if call.__name__ == "collective_rpc":  # the workers know what a sleep does to them
        engine.agent.watch(after=False)
    result = call(*args, **kwargs)  # after one worker's exception, the others' replies are out of step
    engine.agent.watch(after=True)
    return result


@RESUME_GUARD.wraps("EngineCore.resume_scheduler")
@RESUME_GUARD.wraps("DPEngineCoreProc.resume_scheduler")
def _resume_scheduler(resume: Callable[[], None], core: Any) -> None:
    """`/resume` checks nothing. In older releases, such as 0.21, nor does a `/wake_up` of the weights alone."""
    if not uses_crosscard(core.vllm_config) or (engine := _engine_of(core)).resuming:
        resume()
    elif engine.agent.may_resume(awake=True):
        engine.resume()


@FRONT_END.wraps("AsyncLLM.resume_generation")
async def _resume_generation(resume: Callable[[], Any], client: Any) -> None:
    """Waking its memory does not resume this vLLM, so a resume must count even while that sleeps."""
    engine = vars(client).get(ENGINE)
    if engine is None or await asyncio.to_thread(engine.run, partial(engine.agent.may_resume, awake=False)):
        await resume()


@FRONT_END.changes
def _watch_front_end(module: ModuleType) -> None:
    from crosscard.integrations.watched import watched

    for name in ("collective_rpc", "sleep", "wake_up"):
        wrapt.wrap_function_wrapper(module.AsyncLLM, name, partial(watched, ENGINE))
