"""vLLM's engine, as an `Agent` drives it."""

import asyncio
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import msgspec

from crosscard.errors import UsageError
from crosscard.integrations import patching
from crosscard.integrations.vllm import adapter, prefixes
from crosscard.integrations.vllm.opt_in import WORKER_CALL
from crosscard.integrations.vllm.patches import stamps
from crosscard.integrations.vllm.patches.core import ENGINE, TURN
from crosscard.integrations.vllm.target import logger
from crosscard.link.waiting import in_background
from crosscard.protocol import MAX_TIMEOUT, Answer, Look, OpenCall, PauseMode
from crosscard.server.agent import Agent
from crosscard.server.engine import NO_VERSION, Engine, FrontEndEngine

T = TypeVar("T")

_CALL = msgspec.msgpack.Decoder(OpenCall)
_making = threading.Lock()
here: "CoreEngine | None" = None
"""This process's. A worker that shares the process, as on one card, can use it."""


class CoreEngine(Engine):
    """Runs on the engine's own thread, between its steps, so a pause costs no round trip."""

    def __init__(self, core: Any) -> None:
        self._core, self.agent = core, Agent(self, logger)
        self._parent = os.getppid()
        self.in_lockstep = getattr(core, "dp_group", None) is not None
        stamps.label(core.scheduler, NO_VERSION)
        self.resuming = False
        """The guard has been passed, or the agent itself resumes."""
        self.turns = 0
        """Grows whenever an engine that had nothing to do might go on to touch the model."""
        self.look: Callable[[Callable[[], bool]], object] | None = None
        """What an idle engine does ahead of a sync. It is given a way to ask, later, whether all is still as it was."""
        self.has_bare_requests = False
        """Whether one that asks for the policy was given no adapter, as the version had none."""

    @classmethod
    def of(cls, core: Any) -> "CoreEngine":
        global here
        with _making:
            if ENGINE not in vars(core):
                here = vars(core)[ENGINE] = cls(core)
        engine: CoreEngine = vars(core)[ENGINE]
        return engine

    def answer(self, call: bytes, name: str, address: str | None, token: str | None) -> "bytes | Future[bytes]":
        """For a front end. It may be called on any thread, and does not wait."""
        self.agent.attend(name, address, token)
        asked = _CALL.decode(call)

        def answer() -> bytes:
            return msgspec.msgpack.encode(_with_patches(self.agent.answer(asked)))

        return msgspec.msgpack.encode(Answer(self.agent.status)) if isinstance(asked, Look) else in_background(answer)

    def run(self, work: Callable[[], T]) -> T:
        done: Future[T] = Future()

        def attempt() -> None:
            try:
                done.set_result(work())
            except Exception as error:
                done.set_exception(error)

        self._core.input_queue.put_nowait((TURN, attempt))
        return done.result(MAX_TIMEOUT)

    def look_ahead(self) -> None:
        def attempt() -> None:
            turns = self.turns
            if self.look and not self._core.has_work():
                self.look(lambda: self.turns == turns)

        if self.look:
            self._core.input_queue.put_nowait((TURN, attempt))

    def is_paused(self) -> bool:
        return bool(self._core.is_scheduler_paused())

    def pause(self, mode: PauseMode) -> "Future[None] | None":
        draining: Future[None] | None = self._core.pause_scheduler(
            mode="keep" if mode == "continue" else mode, clear_cache=False
        )
        self.turns += draining is not None
        return draining

    def clear_caches(self, mode: PauseMode) -> bool:
        core = self._core
        multimodal = core.vllm_config.model_config.multimodal_config is not None
        connected = core.scheduler.connector is not None  # vLLM 0.21 fails a request to reset one that it lacks
        # An encoder's cache cannot be cleared around the requests that use it.
        spares_running = not core.scheduler.running or (mode == "continue" and not multimodal)
        if spares_running and prefixes.can_forget(core.scheduler):
            prefixes.forget(core.scheduler)
        elif not core.reset_prefix_cache(reset_running_requests=True, reset_connector=connected):
            return False
        if multimodal:
            core.reset_encoder_cache()
        return True

    def call_workers(self, call: bytes) -> Sequence[bytes]:
        answers: list[bytes] = self._core.model_executor.collective_rpc(WORKER_CALL, args=(call,))
        return answers

    def publish(self, label: str) -> None:
        stamps.label(self._core.scheduler, label)
        if hasattr(self._core, "set_weight_version"):
            self._core.set_weight_version(label)
        if self.has_bare_requests and (room := self.agent.of_workers.adapter) and room.in_use:
            self._abort_bare_requests()

    def resume(self) -> None:
        self.turns += 1
        self.resuming = True
        try:
            self._core.resume_scheduler()
        finally:
            self.resuming = False

    def is_orphaned(self) -> bool:
        return os.getppid() != self._parent  # vLLM's engines run on when the process that started them is killed

    def agree(self, willing: bool) -> bool:
        from vllm.config import ParallelConfig

        # Only once all have stopped stepping is their group free for this.
        if self.in_lockstep and self.is_paused() and not self._core.engines_running:
            return not ParallelConfig.has_unfinished_dp(self._core.dp_group, not willing)
        return willing

    def _abort_bare_requests(self) -> None:
        """They would be answered from the base, under the adapter's version. A worker cannot give them one now."""
        from vllm.v1.request import RequestStatus

        self.has_bare_requests, scheduler = False, self._core.scheduler
        bare = [name for name, each in scheduler.requests.items() if getattr(each, adapter.BARE, False)]
        self._core._send_abort_outputs(scheduler.finish_requests(bare, RequestStatus.FINISHED_ABORTED))


class ClientEngine(FrontEndEngine):
    """For vLLM 0.14, whose engines cannot pause. `client` is its `AsyncLLM`."""

    def __init__(self, client: Any) -> None:
        super().__init__()
        self._client, self.agent = client, Agent(self, logger)

    @classmethod
    def of(cls, client: Any) -> "ClientEngine":
        if ENGINE not in vars(client):
            vars(client)[ENGINE] = cls(client)
        engine: ClientEngine = vars(client)[ENGINE]
        return engine

    def is_paused(self) -> bool:
        return bool(self._client._paused)

    def pause(self, mode: PauseMode) -> "Future[None]":
        if mode in ("keep", "continue") and self.agent.status.is_fit:
            raise UsageError(f"pause={mode!r} needs vLLM 0.21 or later. Use 'wait' or 'abort'.")
        return super().pause(mode)

    def clear_caches(self, mode: PauseMode) -> bool:
        self._wait(self._client.reset_mm_cache())
        return self._wait(self._client.reset_prefix_cache(reset_running_requests=True)) is not False

    def call_workers(self, call: bytes) -> Sequence[bytes]:
        engines = self._wait(on_every_engine(self._client, "collective_rpc", WORKER_CALL, None, (call,)))
        return [answer for answers in engines for answer in answers]

    def publish(self, label: str) -> None:
        """This vLLM shows no version."""

    async def _pause(self, mode: PauseMode) -> None:
        await self._client.pause_generation(wait_for_inflight_requests=mode == "wait", clear_cache=False)
        # Not by vLLM's own wait, which it skips on a server that is paused already.
        while self._client.output_processor.has_unfinished_requests():
            await asyncio.sleep(0.005)

    async def _resume(self) -> None:
        await type(self._client).resume_generation.__wrapped__(self._client)


async def on_every_engine(client: Any, method: str, *args: object) -> list[Any]:
    """vLLM's own calls give the first data-parallel engine's result alone."""
    core = client.engine_core
    calls = (core._call_utility_async(method, *args, engine=engine) for engine in core.core_engines)
    return list(await asyncio.gather(*calls))


def _with_patches(answer: Answer) -> Answer:
    patches = patching.merged([answer.status.patches, patching.states("vllm")])
    return msgspec.structs.replace(answer, status=msgspec.structs.replace(answer.status, patches=patches))
