"""Carries a trainer over a server that has died, or has lost its version: wait, send again if need be, and retry.

Only the main process sees the failure, but under FSDP and ZeRO-3 every rank must help to send. So within `together`,
the main process keeps its failure until the call has ended on every rank.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from crosscard.errors import PeerLostError, untagged
from crosscard.integrations.trl import trainers
from crosscard.integrations.trl.connection import Behind, connection_of

T = TypeVar("T")

logger = logging.getLogger("crosscard")

_TRIES = 6
_DEFERRED = "_crosscard_failures"


def together(generation: Any, attempt: Callable[[], T], send_again: Callable[[], object] | None = None) -> T:
    """On every rank: `attempt`, until the main process has seen it succeed. `generation` is TRL's."""
    from accelerate.utils import broadcast_object_list

    client = generation.vllm_client if generation.accelerator.is_main_process else None
    for tried in range(1, _TRIES + 1):
        failures: list[PeerLostError] = []
        with _collecting(client, failures):
            result = attempt()
        verdict: list[Any] = [None]
        if failures:
            verdict = [_recover(client, failures[0], tried)]
        if generation.accelerator.num_processes > 1:
            broadcast_object_list(verdict)
        if verdict[0] is None:
            return result
        if isinstance(verdict[0], Exception):
            raise verdict[0]
        if verdict[0] == "send" and send_again:
            send_again()
    raise AssertionError("the last try gives a result or an error")


@contextmanager
def deferring(client: Any) -> Iterator[None]:
    """Around a call of the main process's alone."""
    try:
        yield
    except PeerLostError as failure:
        if (failures := vars(client).get(_DEFERRED)) is None:
            raise
        failures.append(failure)


def generating(client: Any, generate: Callable[[], T], prompts: Sequence[Any], n: int) -> Any:
    """A client's `generate`, for a trainer that calls it through TRL's `VLLMGeneration`, or by itself."""
    if _DEFERRED in vars(client):
        with deferring(client):
            return generate()
        return no_samples(prompts, n)
    trainer, tried = trainers.owner_of(client), 0
    while True:
        try:
            return generate()
        except PeerLostError as failure:
            verdict = _recover(client, failure, tried := tried + 1)
            if isinstance(verdict, Exception):
                raise verdict from None
            if verdict == "send":
                send = trainers.sender_of(trainer) if trainer and trainers.runs_alone(trainer) else None
                if send is None:
                    raise
                send()


def no_samples(prompts: Sequence[Any], n: int) -> dict[str, Any]:
    """What TRL can share out among the ranks, for a call whose result is dropped."""
    return {"prompt_ids": list(prompts), "completion_ids": [[]] * (len(prompts) * n), "logprobs": None}


def _recover(client: Any, failure: PeerLostError, tried: int) -> str | Exception:
    """`send` or `retry`, once the servers are up, or else the error to end with."""
    if tried >= _TRIES:
        return failure
    logger.warning("%s The trainer waits for its servers, and tries again.", untagged(str(failure)))
    try:
        connection_of(client).wait_for_servers(lost=True)
    except Exception as error:
        return error
    return "send" if isinstance(failure, Behind) else "retry"


@contextmanager
def _collecting(client: Any, failures: list[PeerLostError]) -> Iterator[None]:
    if client is None:
        yield
        return
    vars(client)[_DEFERRED] = failures
    try:
        yield
    finally:
        del vars(client)[_DEFERRED]
