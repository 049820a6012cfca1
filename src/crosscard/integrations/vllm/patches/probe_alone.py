"""Gives a probe's requests steps of their own, and with LoRA also the check's scoring.

Some kernels serve only a step of one token. With one slot for adapters, other requests could keep a probe waiting for
ever. And vLLM scores a prompt with the adapters of the step's sampled tokens, which on a CPU ends the engine.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from crosscard.integrations.patching import ALL_VLLM, Patch
from crosscard.integrations.vllm.adapter import is_probe

PROBE_ALONE = Patch(
    "probe-alone",
    "vllm",
    ("vllm.v1.core.sched.scheduler",),
    "The proof that an adapter acts must decode one request alone, and the check score one, however busy the server.",
    ALL_VLLM,
    "avoid",
)
OWN_REQUEST = "crosscard-"
"""How the id of each request of ours begins."""
_PROBES, _STUCK = "_crosscard_probes", "_crosscard_stuck"


@PROBE_ALONE.wraps("Scheduler.add_request")
def _add_request(add: Callable[[Any], Any], scheduler: Any, request: Any) -> Any:
    is_scored = request.request_id.startswith(OWN_REQUEST) and request.sampling_params.prompt_logprobs is not None
    if is_probe(request.lora_request) or (is_scored and scheduler.lora_config):
        vars(scheduler).setdefault(_PROBES, []).append(request)
    return add(request)


@PROBE_ALONE.wraps("Scheduler.schedule")
def _schedule(schedule: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    own = vars(scheduler)
    if own.get(_PROBES):
        own[_PROBES] = [each for each in own[_PROBES] if not each.is_finished()]
    if not own.get(_PROBES):
        return schedule(*args, **kwargs)
    from vllm.v1.core.sched.request_queue import RequestQueue

    probe = own[_PROBES][0]
    seated = probe in scheduler.running
    has_seat = seated or len(scheduler.running) < scheduler.max_num_running_reqs
    # Where the probe finds no seat or no cache, the others go on for a step, and so free some.
    alone = not own.pop(_STUCK, False) and has_seat

    def runs(request: Any) -> bool:
        if alone:
            return request is probe
        # A hidden probe's seat must not be given away.
        return request not in own[_PROBES] and (not seated or request in scheduler.running)

    with _only(scheduler, [each for each in own.values() if isinstance(each, RequestQueue)], runs):
        output = schedule(*args, **kwargs)
    own[_STUCK] = alone and not output.total_num_scheduled_tokens
    return output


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
