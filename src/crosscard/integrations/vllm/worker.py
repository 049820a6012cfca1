"""One vLLM worker's end of the sync."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from crosscard.errors import UsageError
from crosscard.integrations import patching
from crosscard.integrations.vllm import engine
from crosscard.integrations.vllm.adapter import base
from crosscard.integrations.vllm.adapter.slot import keeping_adapters
from crosscard.integrations.vllm.adapter.target import VLLMAdapterTarget
from crosscard.integrations.vllm.loaders import loader_for
from crosscard.integrations.vllm.opt_in import uses_backend
from crosscard.integrations.vllm.patches import adapter as adapter_patches
from crosscard.integrations.vllm.served import describe, describe_base
from crosscard.integrations.vllm.target import VLLMTarget
from crosscard.model.fit import fit
from crosscard.model.readback import gaps, read_back
from crosscard.policy.reading import Reading
from crosscard.policy.served import ServedModel
from crosscard.protocol import Answer, Commit, Dial, ReadBack, ReadBase, Status, WorkerCall, WriteProbe
from crosscard.server.worker import Worker
from crosscard.sync.format.manifest import parse_manifest
from crosscard.sync.messages import Rows


class VLLMWorker(Worker):
    """It follows vLLM's order of an update."""

    adapter: VLLMAdapterTarget | None

    def __init__(self, worker: Any) -> None:
        config, model, device = worker.vllm_config, worker.get_model(), torch.device(worker.model_runner.device)
        target = VLLMTarget(model, device, loader_for(model, config, device))
        target.configure(config)
        super().__init__(target)
        self._worker, self._is_backend = worker, uses_backend(config)
        self._start = getattr(worker, "start_weight_update", None) if self._is_backend else None
        if self._start and inspect.signature(self._start).parameters:
            # With its default, vLLM 0.22 would move the weights to the meta device.
            self._start = partial(self._start, is_checkpoint_format=False)
        loras = getattr(worker.model_runner, "lora_manager", None)
        if loras is not None and adapter_patches.SLOT.state == patching.APPLIED:
            self.adapter = VLLMAdapterTarget(loras, config, target)

    @classmethod
    def of(cls, worker: Any) -> "VLLMWorker":
        """Made on first use."""
        if "_crosscard_worker" not in vars(worker):
            worker._crosscard_worker = cls(worker)
        ours: VLLMWorker = worker._crosscard_worker
        return ours

    def connect(self, dial: Dial, stages: bool = True) -> None:
        self._end_update()
        super().connect(dial, stages)
        if engine.here is not None:
            engine.here.look = self._check_ahead

    def fall_asleep(self, tags: set[str], discards: bool) -> None:
        self.target.asleep |= tags
        if discards:
            self.lose_version()
            if self.adapter is not None:
                self.adapter.lose_weights()

    def start_update(self) -> None:
        """Open a vLLM weight update, in place of any that a lost trainer left open."""
        if self._start is not None:
            self._end_update()
            self._start()

    def _answer(self, call: WorkerCall) -> Answer | None:
        if isinstance(call, ReadBack):
            return Answer(Status(), readings=self._read_back(call.manifest))
        if not isinstance(call, WriteProbe | ReadBase):
            return super()._answer(call)
        if self.adapter is None:
            raise UsageError("The server takes no adapter. Start it with --enable-lora.")
        self.target.check_awake()
        if isinstance(call, WriteProbe):
            probed = self.adapter.probe(call.probe)
            return Answer(Status(), obstacle=probed.obstacle, silent=probed.silent)
        model, config = self._worker.get_model(), self._worker.vllm_config
        return Answer(Status(), of_base=base.read(model, config, self.target, call.query, self.adapter.base_is_lost))

    def _status(self) -> Status:
        room = self.adapter and replace(self.adapter.room, is_policy=self.takes_adapters or not self._last_sync)
        return replace(super()._status(), adapter=room, patches=patching.states("vllm"))

    def _describe(self) -> ServedModel:
        target = self.target
        if not self.takes_adapters:
            return describe(self._worker, target)
        served = describe_base(self._worker)
        if self.adapter and self.adapter.mends_base:
            return replace(served, ties=target.ties, spare=target.spare, buffers=target.buffers)
        return served

    def _write(self, call: Commit) -> None:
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

    def _read_back(self, manifest: Rows) -> list[Reading]:
        """A trainer's connection is left alone."""
        target, model = self.target, self._worker.get_model()
        if "weights" in target.asleep:
            raise UsageError(f"The server's weights are asleep. {target.wake_advice}, then ask again.")
        if not manifest:
            return self.adapter.read_back() if self.adapter else []
        loader = loader_for(model, self._worker.vllm_config, target.device)
        found = fit(model, parse_manifest(manifest), target.parts, loader.as_created, loader.holds_last_shard, False)
        return [*read_back(model, found), *gaps(found)]

    @contextmanager
    def _no_room_needed(self) -> Iterator[None]:
        """From 0.35, an update makes room for a reload, and empties torch's cache after it. Routes need no room."""
        runner, split = vars(self._worker.model_runner), self.target.split()
        hidden = {"extensible_kv_cache": runner["extensible_kv_cache"]} if "extensible_kv_cache" in runner else {}
        if split and not split.groups and (not split.coding or (self._receiver and self._receiver.takes_codes)):
            runner.update(dict.fromkeys(hidden))
        try:
            yield
        finally:
            runner.update(hidden)

    def _check_ahead(self, undisturbed: Callable[[], bool]) -> None:
        if self._receiver is not None and not self.takes_adapters:
            self.attempt(partial(self.target.check_ahead, undisturbed))

    def _end_update(self) -> None:
        """End an update that is open, as a lost trainer may leave one."""
        if self._is_backend and getattr(self._worker, "_weight_update_active", False):
            with keeping_adapters(self._worker.model_runner, awake="weights" not in self.target.asleep):
                self._worker.finish_weight_update()
