"""Tells an older vLLM, which needs no patch of its engine, from a newer one in which the patch's target has moved."""

import inspect


def pauses_in_front_end() -> bool:
    """Whether the front end holds new requests back and waits for all the others, as in vLLM 0.14."""
    from vllm.v1.core.sched.scheduler import Scheduler

    if hasattr(Scheduler, "set_pause_state"):
        return False
    from vllm.v1.engine.async_llm import AsyncLLM

    return "_pause_cond" in inspect.getsource(AsyncLLM)
