"""Gives a probe's requests steps of their own.

Some kernels serve only a step of one token. And with one slot for adapters, other requests could keep a probe waiting
for ever.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from crosscard.integrations import patching
from crosscard.integrations.vllm.adapter import is_probe


def install() -> None:
    patching.apply("probe-alone", _patch)


def _patch(module: ModuleType) -> None:
    from vllm.v1.core.sched.request_queue import RequestQueue

    kind = module.Scheduler
    add, schedule = kind.add_request, kind.schedule

    @functools.wraps(add)
    def add_request(scheduler: Any, request: Any) -> Any:
        if is_probe(request.lora_request):
            scheduler._crosscard_probes = [*scheduler._crosscard_probes, request]
        return add(scheduler, request)

    @functools.wraps(schedule)
    def schedule_alone(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if scheduler._crosscard_probes:
            scheduler._crosscard_probes = [each for each in scheduler._crosscard_probes if not each.is_finished()]
        if not scheduler._crosscard_probes:
            return schedule(scheduler, *args, **kwargs)
        probe = scheduler._crosscard_probes[0]
        seated = probe in scheduler.running
        has_seat = seated or len(scheduler.running) < scheduler.max_num_running_reqs
        # Where the probe finds no seat or no cache, the others go on for a step, and so free some.
        alone, scheduler._crosscard_stuck = has_seat and not scheduler._crosscard_stuck, False

        def runs(request: Any) -> bool:
            if alone:
                return request is probe
            # A hidden probe's seat must not be given away.
            return not is_probe(request.lora_request) and (not seated or request in scheduler.running)

        with _only(scheduler, [each for each in vars(scheduler).values() if isinstance(each, RequestQueue)], runs):
            output = schedule(scheduler, *args, **kwargs)
        scheduler._crosscard_stuck = alone and not output.total_num_scheduled_tokens
        return output

    kind._crosscard_probes, kind._crosscard_stuck = (), False
    kind.add_request, kind.schedule = add_request, schedule_alone


@contextmanager
def _only(scheduler: Any, queues: list[Any], runs: Callable[[Any], bool]) -> Iterator[None]:
    waiting = [(queue, [each for each in queue if not runs(each)]) for queue in queues]
    running = [each for each in scheduler.running if not runs(each)]
    scheduler.running[:] = [each for each in scheduler.running if runs(each)]
    for queue, hidden in waiting:
        queue.remove_requests(hidden)
    try:
        yield
    finally:
        scheduler.running[:0] = running
        for queue, hidden in waiting:
            for each in hidden:
                queue.add_request(each)
