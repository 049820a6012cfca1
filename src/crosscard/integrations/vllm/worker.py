"""One vLLM worker's end of the sync."""

import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
import torch
import vllm
from msgspec.structs import replace

from crosscard.errors import UsageError
from crosscard.integrations import patching
from crosscard.integrations.vllm.adapter.slot import keeping_adapters
from crosscard.integrations.vllm.adapter.target import VLLMAdapterTarget
from crosscard.integrations.vllm.control import CONTROL_VERSION, Status
from crosscard.integrations.vllm.loaders import loader_for
from crosscard.integrations.vllm.opt_in import uses_backend
from crosscard.integrations.vllm.patches import adapter, commit
from crosscard.integrations.vllm.served import describe, describe_base
from crosscard.integrations.vllm.target import VLLMTarget
from crosscard.policy.served import ServedModel
from crosscard.protocol import reported_error
from crosscard.server.worker import WorkerReceiver
from crosscard.sync.messages import Resumed
from crosscard.sync.receiver.receiver import PauseRequest


class VLLMReceiver(WorkerReceiver):
    """The receiver inside a vLLM worker. It answers the trainer's calls, and follows vLLM's order of an update."""

    adapter: VLLMAdapterTarget | None

    def __init__(self, worker: Any) -> None:
        from vllm.v1.engine.core import EngineCore

        config, model, device = worker.vllm_config, worker.get_model(), torch.device(worker.model_runner.device)
        target = VLLMTarget(model, device, loader_for(model, config, device))
        target.configure(config)
        super().__init__(target, f"vllm-{config.instance_id.partition('_dp')[0]}.sock")
        self._worker = worker
        self._served: ServedModel | None = None
        self._is_backend = uses_backend(config)
        self._scheduler_sleeps = self._is_backend and "mode" in inspect.signature(EngineCore.sleep).parameters
        self._start = getattr(worker, "start_weight_update", None) if self._is_backend else None
        if self._start and inspect.signature(self._start).parameters:
            # With its default, vLLM 0.22 would move the weights to the meta device.
            self._start = partial(self._start, is_checkpoint_format=False)
        # The engine and the front end run the same code as this process, so a patch that fits here fits there.
        self._patches = patching.states("vllm")
        self._refusal = patching.refusal(self._patches)
        loras = getattr(worker.model_runner, "lora_manager", None)
        if loras is not None and all(self._patches[name] == patching.APPLIED for name in adapter.PATCHES):
            self.adapter = VLLMAdapterTarget(loras, config, target)

    @classmethod
    def of(cls, worker: Any) -> "VLLMReceiver":
        """The worker's receiver, made on first use."""
        if "_crosscard_receiver" not in vars(worker):
            worker._crosscard_receiver = cls(worker)
        receiver: VLLMReceiver = worker._crosscard_receiver
        return receiver

    def answer(self, action: Callable[[], None] | None = None, describing: bool = False) -> dict[str, Any]:
        """Run `action` and return this worker's status.

        Never raises: after one worker's exception, vLLM gives the other workers' replies to later calls.
        """
        failure = self.attempt(action) if action else None
        status = Status(
            control_version=CONTROL_VERSION,
            vllm_version=vllm.__version__,
            address=self.address,
            address_is_default=self.address_is_default,
            scheduler_sleeps=self._scheduler_sleeps,
            asleep=tuple(sorted(self.target.asleep)),
            torn=self.unfit,
            failed_check=self.failed_check,
            fallback=self.target.fallback,
            error=failure,
            patches=self._patches,
            refusal=self._refusal,
            model=msgspec.to_builtins(self._served) if describing else None,
            version=self.version,
            reaches_engine=commit.engine_is_here(),
            adapter=msgspec.to_builtins(self.adapter.room) if self.adapter else None,
            last_sync=msgspec.to_builtins(self.last_sync),
        )
        return msgspec.structs.asdict(status)

    def prepare(self, fields: object) -> None:
        if self._refusal:
            raise UsageError(self._refusal)
        super().prepare(fields)
        self._served = describe_base(self._worker) if self.takes_adapters else describe(self._worker, self.target)
        if self.takes_adapters and self.adapter and self.adapter.mends_base:
            target = self.target
            self._served = replace(self._served, ties=target.ties, spare=target.spare, buffers=target.buffers)

    def ask_adapter(self, question: Callable[[VLLMAdapterTarget], object]) -> dict[str, Any]:
        """This worker's status, with the `reply` that its adapter gives."""
        replies = []

        def ask() -> None:
            if self.adapter is None:
                raise UsageError("The server takes no adapter. Start it with --enable-lora.")
            self.target.check_awake()
            replies.append(msgspec.json.encode(question(self.adapter)).decode())

        return self.answer(ask) | {"reply": "".join(replies)}

    def update(self) -> None:
        """Receive one version as a whole vLLM weight update, so that one request does the work of three."""
        if self.takes_adapters:  # which is no weight update to vLLM
            self.receive()
            return
        self.target.check_awake()
        with self._no_room_needed():
            self.start_update()
        try:
            self.receive()
        finally:
            self._end_update()

    def lose_weights(self) -> None:
        """The server is about to discard its weights, so the next version must be the whole model."""
        self.close()
        if self.adapter is not None:
            self.adapter.lose_weights()

    def start_update(self) -> None:
        """Open a vLLM weight update, in place of any that a lost trainer left open."""
        if self._start is not None:
            self._end_update()
            self._start()

    @contextmanager
    def _no_room_needed(self) -> Iterator[None]:
        """From 0.35, an update makes room for a reload, and empties torch's cache after it. Routes need no room."""
        runner, split = vars(self._worker.model_runner), self.target.split()
        hidden = {"extensible_kv_cache": runner["extensible_kv_cache"]} if "extensible_kv_cache" in runner else {}
        if split is not None and not split.groups:
            runner.update(dict.fromkeys(hidden))
        try:
            yield
        finally:
            runner.update(hidden)

    def _staging(self) -> None:
        if commit.engine_is_here() and not self.takes_adapters:
            commit.if_idle(lambda undisturbed: self.attempt(partial(self.target.check_ahead, undisturbed)))

    def _pause(self, request: PauseRequest) -> None:
        def answer(done: Future[commit.Statuses]) -> None:
            if error := done.exception():
                request.answer(error)
            elif (status := done.result()[0])["error"]:
                request.answer(reported_error("The worker", *status["error"]))
            else:
                request.answer(Resumed(status["pause_seconds"], status["drain_seconds"], status["fallback"]))

        if commit.engine_is_here():
            commit.from_any_thread(request.mode, answer)
        else:
            super()._pause(request)

    def _end_update(self) -> None:
        if self._is_backend and getattr(self._worker, "_weight_update_active", False):
            with keeping_adapters(self._worker.model_runner, awake="weights" not in self.target.asleep):
                self._worker.finish_weight_update()
