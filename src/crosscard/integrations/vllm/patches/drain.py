"""Makes a `wait` pause finish preempted requests too.

vLLM drains only the requests that are running. One that it has preempted for lack of KV cache has half its response,
and would get the rest from the next version.
"""

import functools
from types import ModuleType
from typing import Any

from crosscard.integrations import patching
from crosscard.integrations.vllm.opt_in import uses_crosscard
from crosscard.integrations.vllm.patches.front_end import pauses_in_front_end


def install() -> None:
    patching.apply("drain", _patch, unless=pauses_in_front_end)


def _patch(module: ModuleType) -> None:
    kind = module.Scheduler
    states, preempted = module.PauseState, module.RequestStatus.PREEMPTED
    set_state, count, schedule = kind.set_pause_state, kind.get_num_unfinished_requests, kind.schedule

    def preempted_to_finish(scheduler: Any) -> int:
        requests = scheduler.requests.values() if scheduler._crosscard_draining else ()
        return sum(each.status == preempted for each in requests)

    @functools.wraps(set_state)
    def set_pause_state(scheduler: Any, pause_state: Any) -> None:
        # Only a pause that stops a running engine: after a `keep`, its weights may be asleep or incomplete.
        running = scheduler.pause_state == states.UNPAUSED or scheduler._crosscard_draining
        waits = running and pause_state == states.PAUSED_NEW
        scheduler._crosscard_draining = waits and uses_crosscard(scheduler.vllm_config)
        set_state(scheduler, pause_state)

    @functools.wraps(count)
    def get_num_unfinished_requests(scheduler: Any) -> int:
        return int(count(scheduler)) + preempted_to_finish(scheduler)

    @functools.wraps(schedule)
    def schedule_preempted(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if not preempted_to_finish(scheduler):
            return schedule(scheduler, *args, **kwargs)
        # One step as if there were no pause, with the requests that have not begun out of sight.
        new = [each for each in scheduler.waiting if each.status != preempted]
        scheduler.waiting.remove_requests(new)
        scheduler._pause_state = states.UNPAUSED
        try:
            return schedule(scheduler, *args, **kwargs)
        finally:
            scheduler._pause_state = states.PAUSED_NEW
            for each in new:
                scheduler.waiting.add_request(each)

    kind._crosscard_draining = False
    kind.set_pause_state = set_pause_state
    kind.get_num_unfinished_requests = get_num_unfinished_requests
    kind.schedule = schedule_preempted
