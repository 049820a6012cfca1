"""The plugin's part in SGLang's HTTP process, which admits requests and so is where a pause begins.

SGLang's own order of an update takes five requests, waits for running requests even to look at the weights, and leaves
the server paused if its trainer dies on the way. Here a commit is one request, which runs to its end.
"""

import asyncio
import logging
import time
from typing import Any

import msgspec
from msgspec.structs import replace
from sglang.srt import runtime_context
from sglang.srt.managers import io_struct

from crosscard.errors import CrosscardError, DeadlineError, UsageError
from crosscard.integrations import patching
from crosscard.integrations.sglang import WORKER_HANDLER
from crosscard.integrations.sglang.control import Answer, Call, Status

logger = logging.getLogger("sglang.crosscard")

_POLL_SECONDS = 0.001
_ABORT_SECONDS = 0.1


class FrontEnd:
    """Answers a trainer's calls. `manager` is SGLang's `TokenizerManager`."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self.torn = False
        """Whether any rank holds part of a version."""
        self._holds_pause = False
        """Whether the server is paused only because a sync failed."""
        self._committing = asyncio.Lock()
        self._turn = 0
        """A commit that is draining gives up once this has moved on."""

    async def answer(self, payload: object) -> Any:
        manager = self._manager
        try:
            answer = await self._answer(msgspec.convert(payload, Call))
        except Exception as error:
            if not isinstance(error, CrosscardError | msgspec.ValidationError):
                logger.exception("crosscard could not answer its trainer")
            answer = Answer(error=(type(error).__name__, str(error)))
        starting = manager.server_status.name == "Starting"
        answer = replace(answer, model_name=manager.served_model_name, starting=starting, paused=manager.is_pause)
        return io_struct.PluginWeightUpdateReqOutput(success=True, message=msgspec.json.encode(answer).decode())

    async def _answer(self, call: Call) -> Answer:
        if refusal := _refusal():
            raise UsageError(refusal)
        if call.call == "ping":
            return Answer()
        if call.call == "score":
            return Answer(scores=await self._score(call.tokens))
        if call.call == "decode":
            return await self._decode(call)
        if call.call == "status":
            return Answer(workers=await self._ask_ranks(call), context=self._manager.max_req_input_len - 1)
        self._turn += 1
        # A call that is cancelled halfway would put the schedulers' replies out of step, or leave a pause behind.
        return await asyncio.shield(self._in_turn(call, self._turn))

    async def _in_turn(self, call: Call, turn: int) -> Answer:
        async with self._committing:
            if call.call == "commit":
                return await self._commit(call, turn)
            if call.call == "halt":
                self._holds_pause |= not self._manager.is_pause
                await self._pause(replace(call, pause="abort"), turn)
                return Answer(workers=await self._ask_ranks(call))
            return Answer(workers=await self._ask_ranks(call) if call.call == "prepare" else [])

    async def _commit(self, call: Call, turn: int) -> Answer:
        manager, started = self._manager, time.perf_counter()
        was_running, workers = not manager.is_pause, []
        try:
            if call.pause:
                await self._pause(call, turn)
            drained = time.perf_counter()
            workers = await self._ask_ranks(call)
        finally:
            written = bool(workers) and not any(each.error for each in workers)
            if written:
                manager._update_weight_version_if_provided(str(workers[0].version))
            if self.torn:
                self._holds_pause |= not manager.is_pause
                manager.is_pause = True
            elif (call.pause and was_running) or (written and (call.pause or self._holds_pause) and _fit(workers)):
                self._holds_pause = False
                await manager.continue_generation(io_struct.ContinueGenerationReqInput(torch_empty_cache=False))
        if call.pause is None:
            return Answer(workers=workers)
        if manager.mm_processor is not None:
            manager.mm_processor.clear_preprocess_cache()
        return Answer(workers=workers, pause_seconds=time.perf_counter() - started, drain_seconds=drained - started)

    async def _pause(self, call: Call, turn: int) -> None:
        """Return once nothing generates, and no request holds any cache."""
        manager = self._manager
        was_paused, manager.is_pause = manager.is_pause, True  # new requests wait for this
        try:
            if call.pause in ("wait", "abort") and await manager.model_update_lock.is_locked():
                if was_paused:  # and so may have kept requests, which must run to end
                    if not _fit(await self._ask_ranks(Call("status"))):
                        return
                    resume = io_struct.ContinueGenerationReqInput(torch_empty_cache=False)
                    await manager._async_dispatch_to_scheduler(resume)
                await self._drain(call, turn)
        finally:
            if manager.is_pause:
                await manager.pause_generation(io_struct.PauseGenerationReqInput(mode="retract"))

    async def _drain(self, call: Call, turn: int) -> None:
        manager, deadline, abort_at = self._manager, time.monotonic() + call.seconds, 0.0
        while await manager.model_update_lock.is_locked():  # which each running request holds
            if turn != self._turn:
                raise CrosscardError("The trainer gave up while the server drained. Sync again.")
            if not manager.is_pause:
                raise CrosscardError("Someone resumed the server during the sync. Sync again.")
            if time.monotonic() > deadline:
                raise DeadlineError(
                    f"The server's requests did not end within {call.seconds:g} s. Raise the timeout, or pause with "
                    "'abort' or 'keep'."
                )
            if call.pause == "abort" and time.monotonic() >= abort_at:  # again, for those that were being tokenised
                abort_at = time.monotonic() + _ABORT_SECONDS
                manager.abort_request(abort_all=True)
            await asyncio.sleep(_POLL_SECONDS)

    async def _ask_ranks(self, call: Call) -> list[Status]:
        self._manager.auto_create_handle_loop()
        request = io_struct.PluginWeightUpdateReqInput(handler=WORKER_HANDLER, payload=msgspec.to_builtins(call))
        (reply,) = await asyncio.shield(self._manager.plugin_weight_update_communicator(request))
        if not reply.success:
            raise UsageError(f"SGLang's schedulers have not loaded crosscard's plugin: {reply.message}. See its log.")
        workers = msgspec.json.decode(reply.message, type=list[Status])
        self.torn = any(each.torn for each in workers)
        return workers

    async def _score(self, tokens: list[int]) -> list[float | None]:
        facts = await self._generate(tokens, {"max_new_tokens": 0, "temperature": 0}, logprob_start_len=0)
        return [score for score, *_ in facts["input_token_logprobs"][1:]]

    async def _decode(self, call: Call) -> Answer:
        neutral = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
        facts = await self._generate(call.tokens, neutral | {"max_new_tokens": call.count, "ignore_eos": True})
        made = facts["output_token_logprobs"]
        return Answer(scores=[score for score, *_ in made], tokens=[token for _, token, *_ in made])

    async def _generate(self, tokens: list[int], sampling: dict[str, Any], **options: Any) -> Any:
        """Through this route, as `/generate` may want another key."""
        request = io_struct.GenerateReqInput(input_ids=tokens, sampling_params=sampling, return_logprob=True, **options)
        return [reply async for reply in self._manager.generate_request(request)][-1]["meta_info"]


def _fit(workers: list[Status]) -> bool:
    return not any(each.torn or each.asleep for each in workers)


def _refusal() -> str | None:
    """Only one process may admit requests, and its schedulers must all answer as one."""
    parallel = runtime_context.get_parallel()
    sizes = {
        "--dp-size": parallel.dp_size,
        "--attn-dp-size": parallel.attn_dp_size,
        "--pp-size": parallel.pp_size,
        "--tokenizer-worker-num": runtime_context.get_serving().tokenizer_worker_num,
    }
    for flag, size in sizes.items():
        if size > 1:
            return f"The server has {flag} {size}, and crosscard syncs SGLang only with 1. Run several servers instead."
    if (mode := runtime_context.get_disagg().disaggregation_mode) != "null":
        return f"The server has --disaggregation-mode {mode}, and crosscard syncs only one that prefills and decodes."
    return patching.refusal(patching.states("sglang"))
