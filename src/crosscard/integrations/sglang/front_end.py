"""The plugin's part in SGLang's HTTP process, which admits requests and so is where a pause begins."""

import asyncio
import base64
import math
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec
import psutil
import sglang
from msgspec.structs import replace
from sglang.srt import runtime_context
from sglang.srt.managers import io_struct

from crosscard.errors import UsageError
from crosscard.integrations import patching
from crosscard.integrations.sglang import WORKER_HANDLER
from crosscard.integrations.sglang.target import logger
from crosscard.protocol import Answer, Call, Decoded, Generate, Look, PauseMode, Status
from crosscard.server import asgi, stamps
from crosscard.server.agent import Agent
from crosscard.server.engine import NO_VERSION, FrontEndEngine
from crosscard.server.gate import FrontEnd, Gate

_POLL_SECONDS = 0.001
_ABORT_SECONDS = 0.1


class SGLangEngine(FrontEndEngine, FrontEnd):
    """`manager` is SGLang's `TokenizerManager`."""

    def __init__(self, manager: Any) -> None:
        super().__init__()
        self._manager, self.agent, self._gate = manager, Agent(self, logger), Gate(self)
        self._label: str | None = None
        self._obstacle = _obstacle()
        if self._obstacle is None:
            serving = runtime_context.get_serving()
            self.agent.attend(f"sglang-{serving.host}-{serving.port}.sock")

    async def serve(self, scope: asgi.Event, receive: asgi.Receive, send: asgi.Send, app: asgi.App) -> None:
        await self._gate.serve(asgi.Request(scope, receive, send), app)

    async def reply(self, payload: object) -> Any:
        message = msgspec.json.encode(await self.answer(payload)).decode()
        return io_struct.PluginWeightUpdateReqOutput(success=True, message=message)

    async def ask_agents(self, call: Call) -> Answer:
        if self._obstacle or isinstance(call, Look):
            return Answer(self.agent.status)
        return await asyncio.to_thread(self.agent.answer, call)

    def describe(self, status: Status) -> Status:
        manager, patches = self._manager, patching.merged([patching.states("sglang"), status.patches])
        return replace(
            status,
            release=sglang.__version__,
            model_name=manager.served_model_name,
            checkpoint=manager.model_path,
            dtype=str(manager.model_config.dtype),
            context=manager.max_req_input_len - 1,
            starting=manager.server_status.name == "Starting",
            patches=patches,
            refusal=self._obstacle or patching.refusal(patches),
        )

    async def generate(self, call: Generate) -> Decoded:
        neutral = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
        request = io_struct.GenerateReqInput(
            input_ids=call.prompt,
            sampling_params=neutral | {"max_new_tokens": call.count, "ignore_eos": True},
            return_logprob=True,
            **({} if call.count else {"logprob_start_len": 0}),
        )
        facts = [reply async for reply in self._manager.generate_request(request)][-1]["meta_info"]
        found = facts["output_token_logprobs"] if call.count else facts["input_token_logprobs"][1:]
        scores = [score if score is not None and math.isfinite(score) else None for score, *_ in found]
        return Decoded([token for _, token, *_ in found], scores)

    def is_own(self, request: asgi.Request) -> bool:
        """SGLang warms up by a request to itself, and ends if that fails."""
        if self._manager.server_status.name != "Starting":
            return False
        return any(tuple(each.laddr) == tuple(request.scope["client"]) for each in psutil.Process().net_connections())

    def stamping(self, replies: AsyncIterator[Any]) -> AsyncIterator[Any]:
        """SGLang keeps the spans itself, but its OpenAI routes show only the first choice's."""
        wanted = stamps.wanted.get()

        async def passing(spans: dict[int, Any]) -> AsyncIterator[Any]:
            try:
                async for reply in replies:
                    each = enumerate(reply) if isinstance(reply, list) else [(reply.get("index", 0), reply)]
                    spans.update({index: one["meta_info"].get("weight_versions", []) for index, one in each})
                    yield reply
            finally:
                await replies.aclose()  # type: ignore[attr-defined]

        return replies if wanted is None else passing(wanted.spans)

    def is_paused(self) -> bool:
        return bool(self._manager.is_pause)

    def clear_caches(self, mode: PauseMode) -> bool:
        """Each rank clears its own prefix cache as it writes."""
        if self._manager.mm_processor is not None:
            self._manager.mm_processor.clear_preprocess_cache()
        return True

    def call_workers(self, call: bytes) -> Sequence[bytes]:
        return self._wait(self._call_ranks(call))

    def publish(self, label: str) -> None:
        # Another update may have brought a label of its own.
        if label != NO_VERSION or self._manager.config_value("weight_version") == self._label:
            self._wait(self._manager.update_weight_version(io_struct.UpdateWeightVersionReqInput(new_version=label)))
        self._label = label

    async def _call_ranks(self, call: bytes) -> list[bytes]:
        self._manager.auto_create_handle_loop()
        payload = {"call": base64.b64encode(call).decode()}
        request = io_struct.PluginWeightUpdateReqInput(handler=WORKER_HANDLER, payload=payload)
        (reply,) = await self._manager.plugin_weight_update_communicator(request)
        if not reply.success:
            raise UsageError(f"SGLang's schedulers have not loaded crosscard's plugin: {reply.message}. See its log.")
        return msgspec.json.decode(reply.message, type=list[bytes])

    async def _pause(self, mode: PauseMode) -> None:
        """SGLang's own pause leaves out the requests that are still being tokenised."""
        manager, abort_at = self._manager, 0.0
        was_paused, manager.is_pause = manager.is_pause, True  # new requests wait for this
        if mode in ("wait", "abort"):
            if was_paused and await manager.model_update_lock.is_locked():  # it has kept requests, which must end
                await manager._async_dispatch_to_scheduler(
                    io_struct.ContinueGenerationReqInput(torch_empty_cache=False)
                )
            while manager.is_pause and await manager.model_update_lock.is_locked():  # each running request holds it
                if mode == "abort" and time.monotonic() >= abort_at:
                    abort_at = time.monotonic() + _ABORT_SECONDS
                    manager.abort_request(abort_all=True)
                await asyncio.sleep(_POLL_SECONDS)
        if manager.is_pause:
            await manager.pause_generation(io_struct.PauseGenerationReqInput(mode="retract"))

    async def _resume(self) -> None:
        resume = type(self._manager).continue_generation.__wrapped__  # without the guard, which would wait for us
        await resume(self._manager, io_struct.ContinueGenerationReqInput(torch_empty_cache=False))


def _obstacle() -> str | None:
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
    return None
