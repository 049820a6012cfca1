"""Makes a `wait` pause finish preempted requests too.

vLLM drains only the requests that are running. One that it has preempted for lack of KV cache has half its response,
and would get the rest from the next version.
"""

from collections.abc import Callable
from typing import Any

from crosscard.integrations.patching import Patch
from crosscard.integrations.vllm.opt_in import pauses_in_front_end, uses_crosscard

DRAIN = Patch(
    "drain",
    "vllm",
    ("vllm.v1.core.sched.scheduler",),
    "A `wait` pause must finish preempted requests too, or their responses span two versions.",
    "0.21 to 0.36",
    "refuse",
    needs=("Scheduler.pause_state", "PauseState.UNPAUSED", "PauseState.PAUSED_NEW", "RequestStatus.PREEMPTED"),
    unless=pauses_in_front_end,
)
_DRAINING = "_crosscard_draining"


@DRAIN.wraps("Scheduler.set_pause_state")
def _set_pause_state(set_state: Callable[[Any], None], scheduler: Any, pause_state: Any) -> None:
    # Only a pause that stops a running engine: after a `keep`, its weights may be asleep or incomplete.
    running = scheduler.pause_state.name == "UNPAUSED" or vars(scheduler).get(_DRAINING)
    vars(scheduler)[_DRAINING] = running and pause_state.name == "PAUSED_NEW" and uses_crosscard(scheduler.vllm_config)
    set_state(pause_state)


@DRAIN.wraps("Scheduler.get_num_unfinished_requests")
def _get_num_unfinished_requests(count: Callable[[], int], scheduler: Any) -> int:
    return count() + _preempted_to_finish(scheduler)


@DRAIN.wraps("Scheduler.schedule")
def _schedule(schedule: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    if not _preempted_to_finish(scheduler):
        return schedule(*args, **kwargs)
    # One step as if there were no pause, with the requests that have not begun out of sight.
    new, paused = [each for each in scheduler.waiting if not _is_preempted(each)], scheduler.pause_state
    scheduler.waiting.remove_requests(new)
    scheduler._pause_state = type(paused).UNPAUSED
    try:
        return schedule(*args, **kwargs)
    finally:
        scheduler._pause_state = paused
        for each in new:
            scheduler.waiting.add_request(each)


def _preempted_to_finish(scheduler: Any) -> int:
    return sum(map(_is_preempted, scheduler.requests.values())) if vars(scheduler).get(_DRAINING) else 0


def _is_preempted(request: Any) -> bool:
    return request.status is type(request.status).PREEMPTED
