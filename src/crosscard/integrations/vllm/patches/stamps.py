"""Tells a front end which version made each token, where vLLM has no `return_weight_versions` of its own.

An engine marks the first output of each step. The steps of one engine reach a front end whole, and in order.
"""

from collections.abc import AsyncIterator, Callable
from typing import Any

from crosscard.integrations.patching import Patch
from crosscard.integrations.vllm.opt_in import pauses_in_front_end, uses_crosscard

_MARK = "crosscard-version"
_LABEL = "_crosscard_label"
_watched: dict[str, tuple[Any, int]] = {}
"""For each request that wants stamps, its `Stamps`, and the index of its first choice there."""


def _not_needed(_: object) -> bool:
    from vllm import outputs

    return hasattr(outputs, "WeightVersionSpan") or pauses_in_front_end()


ENGINE = Patch(
    "stamp-steps",
    "vllm",
    ("vllm.v1.core.sched.scheduler",),
    "Each step's tokens must carry the version that made them.",
    "0.21 to 0.32",
    "refuse",
    unless=_not_needed,
)
FRONT_END = Patch(
    "stamp-replies",
    "vllm",
    ("vllm.v1.engine.async_llm",),
    "A reply must name those versions, as it does from vLLM 0.33.",
    "0.21 to 0.32",
    "refuse",
    unless=_not_needed,
)


def label(scheduler: Any, name: str) -> None:
    vars(scheduler)[_LABEL] = name


@ENGINE.wraps("Scheduler.update_from_output")
def _update_from_output(update: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    by_client = update(*args, **kwargs)
    if (name := vars(scheduler).get(_LABEL)) is not None:
        for first in (step.outputs[0] for step in by_client.values() if step.outputs):
            first.trace_headers = {**(first.trace_headers or {}), _MARK: name}
    return by_client


@FRONT_END.wraps("OutputProcessor.process_outputs")
def _process_outputs(process: Callable[..., Any], processor: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    if outputs and (headers := outputs[0].trace_headers) and _MARK in headers:
        vars(processor)[_LABEL] = headers.pop(_MARK)
    for output in outputs if _watched else ():
        state = processor.request_states.get(output.request_id)
        if state and output.new_token_ids and (watch := _watched.get(state.external_req_id)):
            watch[0].extend(watch[1] + state.request_index, vars(processor)[_LABEL], len(output.new_token_ids))
    return process(outputs, *args, **kwargs)


@FRONT_END.wraps("AsyncLLM.generate")
def _generate(generate: Callable[..., Any], client: Any, prompt: Any, *args: Any, **kwargs: Any) -> Any:
    """A route calls this once for each of its prompts, in the order of their choices."""
    outputs = generate(prompt, *args, **kwargs)
    if not uses_crosscard(client.vllm_config):
        return outputs
    from crosscard.server.stamps import wanted

    if (stamps := wanted.get()) is None:
        return outputs
    given = dict(zip(("sampling_params", "request_id"), args, strict=False)) | kwargs
    return _watching(outputs, given["request_id"], (stamps, stamps.reserve(given["sampling_params"].n)))


async def _watching(outputs: Any, request_id: str, watch: tuple[Any, int]) -> AsyncIterator[Any]:
    _watched[request_id] = watch
    try:
        async for output in outputs:
            yield output
    finally:
        _watched.pop(request_id, None)
        await outputs.aclose()
