"""Lets the engine commit a staged version by itself: one call pauses, clears the caches, writes and resumes.

Between two of vLLM's own requests for those steps, the server would stand still for a round trip of HTTP.
"""

import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from crosscard.integrations import patching
from crosscard.integrations.vllm.opt_in import uses_crosscard
from crosscard.integrations.vllm.patches.front_end import pauses_in_front_end

Statuses = list[dict[str, Any]]

_PENDING = "_crosscard_commit"
_engine: Any = None
"""This process's, once a trainer has connected."""
_turns = 0
"""Grows whenever an engine that had nothing to do might go on to touch the model."""


def install() -> None:
    patching.apply("commit", _patch, unless=pauses_in_front_end)


def engine_is_here() -> bool:
    return _engine is not None


def from_any_thread(mode: str, then: Callable[[Future[Statuses]], None]) -> None:
    """Queue a commit for the engine's thread, as a request from the front end would be."""
    _engine.input_queue.put_nowait((_Commit, lambda: _Commit(_engine, mode).done.add_done_callback(then)))


def if_idle(look: Callable[[Callable[[], bool]], object]) -> None:
    """From any thread, have the engine's own call `look`, unless it has work. It must raise nothing.

    `look` is given a way to ask, later, whether the engine has done nothing since.
    """

    def run() -> None:
        turns = _turns
        if not _engine.has_work():
            look(lambda: _turns == turns)

    _engine.input_queue.put_nowait((_Commit, run))


def _note_turn() -> None:
    global _turns
    _turns += 1


def _patch(module: ModuleType) -> None:
    call_workers, handle = module.EngineCore.collective_rpc, module.EngineCoreProc._handle_client_request

    @functools.wraps(handle)
    def handle_client_request(core: Any, kind: Any, request: Any) -> Any:
        if kind is _Commit:
            return request()
        _note_turn()
        return handle(core, kind, request)

    @functools.wraps(call_workers)
    def collective_rpc(core: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None) -> Any:
        global _engine
        if method == "crosscard_prepare" and hasattr(core, "input_queue"):
            _engine = core
        if method in ("crosscard_commit", "crosscard_restore") and uses_crosscard(core.vllm_config):
            return _Commit(core, *args).done if method == "crosscard_commit" else _restore(core)
        results = call_workers(core, method, timeout, args, kwargs)
        if method == "crosscard_update" and not _failed(results) and hasattr(core, "set_weight_version"):
            core.set_weight_version(str(results[0]["version"]))
        return results

    module.EngineCore.collective_rpc = collective_rpc
    module.EngineCoreProc._handle_client_request = handle_client_request


class _Commit:
    """It runs on the engine's own thread, between steps, and so raises nothing. `done` gives the workers' statuses."""

    def __init__(self, core: Any, mode: str) -> None:
        self._core, self._started, self._continues = core, time.perf_counter(), mode == "continue"
        self.done: Future[Statuses] = Future()
        earlier: _Commit | None = vars(core).get(_PENDING)  # still draining, for a trainer that has gone
        running = not core.is_scheduler_paused()
        self.was_running: bool = running or (earlier is not None and earlier.was_running)
        try:
            # A paused server may still be draining. But `wait` would also run the requests that it has kept.
            fit = running or not any(each["torn"] or each["asleep"] for each in core.collective_rpc("crosscard_status"))
            draining = (
                core.pause_scheduler(mode="keep" if self._continues else mode, clear_cache=False) if fit else None
            )
        except Exception as error:
            self.done.set_exception(error)
            return
        vars(core)[_PENDING] = self
        if draining is None:
            self._finish(None)
        else:
            _note_turn()
            # The engine reports a drain just before it sleeps on its queue, and would not notice a resume made there.
            finish = functools.partial(self._finish, draining)
            draining.add_done_callback(lambda _: core.input_queue.put_nowait((_Commit, finish)))

    def _finish(self, draining: Future[None] | None) -> None:
        core, drained = self._core, time.perf_counter()
        try:
            if vars(core).get(_PENDING) is not self:
                self.done.set_result(self._refused("The trainer gave up while the server drained. Sync again."))
                return
            del vars(core)[_PENDING]
            if not core.is_scheduler_paused():
                self.done.set_result(self._refused("Someone resumed the server during the sync. Sync again."))
                return
            statuses: Statuses = []
            try:
                if draining is not None:
                    draining.result()
                statuses = self._write()
            finally:
                _note_turn()
                if self.was_running or (statuses and not _failed(statuses)):
                    core.resume_scheduler()  # which refuses while the weights are incomplete, or memory sleeps
            times = {"pause_seconds": time.perf_counter() - self._started, "drain_seconds": drained - self._started}
            self.done.set_result([status | times for status in statuses])
        except Exception as error:
            self.done.set_exception(error)

    def _write(self) -> Statuses:
        core = self._core
        multimodal = core.vllm_config.model_config.multimodal_config is not None
        connected = core.scheduler.connector is not None  # vLLM 0.21 fails a request to reset one that it lacks
        # A connector's cache, and an encoder's, cannot be cleared around the requests that use them.
        if self._continues and core.scheduler.running and not connected and not multimodal:
            _forget_prefixes(core.scheduler)
        elif not core.reset_prefix_cache(reset_running_requests=True, reset_connector=connected):
            return self._refused("The server could not clear its prefix cache, so no weights were sent. See its log.")
        if multimodal:
            core.reset_encoder_cache()
        statuses: Statuses = core.collective_rpc("crosscard_update")
        return statuses

    def _refused(self, why: str) -> Statuses:
        return [status | {"error": ("CrosscardError", why)} for status in self._core.collective_rpc("crosscard_status")]


def _forget_prefixes(scheduler: Any) -> None:
    """Empty the prefix cache, while running requests keep their blocks. vLLM's own reset takes those away."""
    pool = scheduler.kv_cache_manager.block_pool
    pool.evict_blocks({block.block_id for block in pool.blocks if block.block_hash is not None})
    for request in scheduler.running:  # their later blocks rest on the old weights too, so none may ever be matched
        request.cache_salt = os.urandom(16).hex()
        request.block_hashes[:] = [os.urandom(len(each)) for each in request.block_hashes]


def _restore(core: Any) -> Any:
    """Call off a commit that is still draining."""
    pending: _Commit | None = vars(core).pop(_PENDING, None)
    if pending is not None and pending.was_running:
        core.resume_scheduler()
    return core.collective_rpc("crosscard_status")


def _failed(statuses: Statuses) -> bool:
    return any(status["error"] for status in statuses)
