"""The plugin's part in each of SGLang's schedulers, of which there is one for each tensor-parallel rank."""

import base64
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers.io_struct import PluginWeightUpdateReqOutput

from crosscard.errors import CrosscardError, UsageError
from crosscard.integrations import patching
from crosscard.integrations.sglang.served import describe
from crosscard.integrations.sglang.target import SGLangTarget, logger
from crosscard.policy.served import ServedModel
from crosscard.protocol import Answer, Commit, Status
from crosscard.server.worker import Worker


class Rank:
    """Answers the agent, between two steps. `updater` is SGLang's `SchedulerWeightUpdaterManager`."""

    def __init__(self, updater: Any) -> None:
        self._updater = updater
        self._worker: SGLangWorker | None = None
        self.any_torn = False
        """Whether any rank holds part of a version. All ranks agree on it."""

    def answer(self, payload: dict[str, str]) -> Any:
        """Never raises: that would end the server, or leave the other ranks waiting for this one."""
        try:
            # What is made here is also written by the staging thread, which is in no inference mode.
            with torch.inference_mode(False), torch.no_grad():
                worker = self._worker = self._worker or SGLangWorker(self._updater)
                worker.target.asleep = set(self._updater.offload_tags)
                answer = worker.answer(base64.b64decode(payload["call"]))
        except Exception as error:
            if not isinstance(error, CrosscardError):
                logger.exception("crosscard cannot sync this model")
            answer = msgspec.msgpack.encode(Answer.failed(error))
        answers, torn = zip(
            *control_request_all_gather_object((answer, self._worker and self._worker.torn)), strict=True
        )
        self.any_torn = any(torn)
        if self.any_torn:  # before the next step, even under `pause=None`
            self._updater.scheduler.pause_state.pause()
        return PluginWeightUpdateReqOutput(success=True, message=msgspec.json.encode(answers).decode())


class SGLangWorker(Worker):
    target: SGLangTarget

    def __init__(self, updater: Any) -> None:
        self._updater, self._runner = updater, updater.tp_worker.model_runner
        super().__init__(SGLangTarget(self._runner))

    def _status(self) -> Status:
        return replace(super()._status(), patches=patching.states("sglang"))

    def _describe(self) -> ServedModel:
        return describe(self._runner, self.target)

    def _write(self, call: Commit) -> None:
        scheduler, target = self._updater.scheduler, self.target
        if self._updater._session is not None:
            raise UsageError("Another weight update is open on the server. POST /end_weight_update, then sync.")
        target.check_awake()
        if call.pause and not scheduler.pause_state.paused:
            raise CrosscardError("Someone resumed the server during the sync. Sync again.")
        if call.pause and not scheduler.flush_cache(empty_cache=False):
            raise CrosscardError("The server could not clear its prefix cache, so no weights were sent. See its log.")
        if target.device.type != "cpu":  # with overlap scheduling, a forward pass may still be on its own stream
            torch.get_device_module(target.device).synchronize(target.device)
        self.receive()
