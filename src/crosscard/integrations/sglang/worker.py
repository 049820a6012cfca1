"""The plugin's part in each of SGLang's schedulers, of which there is one for each tensor-parallel rank."""

from typing import Any

import msgspec
import torch
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers.io_struct import PluginWeightUpdateReqOutput
from sglang.srt.runtime_context import get_serving

from crosscard.errors import CrosscardError, UsageError
from crosscard.integrations.sglang.control import Call, Status
from crosscard.integrations.sglang.served import describe
from crosscard.integrations.sglang.target import SGLangTarget, logger
from crosscard.server.worker import WorkerReceiver


class Rank:
    """Answers the front end, between two steps. `updater` is SGLang's `SchedulerWeightUpdaterManager`."""

    def __init__(self, updater: Any) -> None:
        self._updater, self._scheduler = updater, updater.scheduler
        self._receiver: WorkerReceiver | None = None
        self._target: SGLangTarget
        self.any_torn = False
        """Whether any rank holds part of a version. All ranks agree on it."""

    def answer(self, payload: object) -> Any:
        """Never raises: that would end the server, or leave the other ranks waiting for this one."""
        commits = False
        try:
            call = msgspec.convert(payload, Call)
            commits = call.call == "commit"
            # What is made here is also written by the staging thread, which is in no inference mode.
            with torch.inference_mode(False), torch.no_grad():
                status = self._status(call)
        except Exception as error:
            if not isinstance(error, CrosscardError):
                logger.exception("crosscard cannot sync this model")
            torn = self._receiver is not None and self._receiver.unfit
            status = Status(torn=torn, error=(type(error).__name__, str(error)))
        statuses: list[Status] = control_request_all_gather_object(status)
        self.any_torn = any(each.torn for each in statuses)
        if self.any_torn:  # even under `pause=None`
            self._scheduler.pause_state.pause()
        elif commits and not any(each.error for each in statuses):
            self._scheduler.record_weight_version_change(str(status.version))
        return PluginWeightUpdateReqOutput(success=True, message=msgspec.json.encode(statuses).decode())

    def _status(self, call: Call) -> Status:
        runner = self._updater.tp_worker.model_runner
        if self._receiver is None:
            self._target = SGLangTarget(runner)
            self._receiver = WorkerReceiver(self._target, f"sglang-{get_serving().port}.sock")
        receiver, target, failure = self._receiver, self._target, None
        target.asleep = set(self._updater.offload_tags)
        if call.call == "prepare":
            failure = receiver.attempt(lambda: receiver.prepare(call.connect))
        elif call.call == "commit":
            failure = receiver.attempt(lambda: self._write(receiver, call))
        elif call.call == "halt":
            receiver.condemn(call.why)
        return Status(
            address=receiver.address,
            address_is_default=receiver.address_is_default,
            asleep=tuple(sorted(target.asleep)),
            torn=receiver.unfit,
            fallback=target.fallback,
            version=receiver.version,
            model=describe(runner, target) if call.call == "prepare" and failure is None else None,
            error=failure,
        )

    def _write(self, receiver: WorkerReceiver, call: Call) -> None:
        scheduler, target = self._scheduler, self._target
        if self._updater._session is not None:
            raise UsageError("Another weight update is open on the server. POST /end_weight_update, then sync.")
        target.check_awake()
        if call.pause and not scheduler.pause_state.paused:
            raise CrosscardError("Someone resumed the server during the sync. Sync again.")
        if call.pause and not scheduler.flush_cache(empty_cache=False):
            raise CrosscardError("The server could not clear its prefix cache, so no weights were sent. See its log.")
        if target.device.type != "cpu":  # with overlap scheduling, a forward pass may still be on its own stream
            torch.get_device_module(target.device).synchronize(target.device)
        receiver.receive()
