"""One rank's part in sending an `ActorPPOTrainer`'s weights."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import deepspeed
import torch
from openrlhf.utils.distributed_util import torch_dist_barrier_and_cuda_sync

from crosscard.errors import CrosscardError, UsageError
from crosscard.integrations.vllm.actors.client import ActorSync
from crosscard.integrations.vllm.actors.options import Options
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.report import Report

_START_SECONDS = 3600.0
"""The engines load their model while the trainer loads its own."""


class Broadcast:
    """Every rank gathers, and rank 0 sends."""

    def __init__(self, trainer: Any, options: Options) -> None:
        self._trainer, self._options = trainer, options
        self._sync: ActorSync | None = None
        self._manifest: list[TensorSpec] | None = None

    def connect(self) -> None:
        """On rank 0: wait for the engines, and refuse now what would fail after the first step."""
        engines = self._trainer.vllm_engines
        if self._trainer.args.ds.lora.rank > 0:
            raise UsageError("crosscard does not sync OpenRLHF's LoRA, nor does OpenRLHF. Set --ds.lora.rank 0.")
        if not all(hasattr(engine, "crosscard_answer") for engine in engines):
            raise UsageError("The engines were made without crosscard. Call enable_openrlhf() before they are.")
        # As in OpenRLHF's own sync, running requests go on under the new weights.
        self._sync = ActorSync(engines, "continue", self._options)
        self._sync.wait_for_servers(_START_SECONDS)

    def send(self) -> Report | None:
        """Returns on every rank once the sync has ended. Rank 0 has its report, or its error."""
        torch.cuda.empty_cache()
        try:
            report = self._send()
        except CrosscardError:  # the gathers have run to their end, so the other ranks are at the barrier
            torch_dist_barrier_and_cuda_sync()
            raise
        torch_dist_barrier_and_cuda_sync()
        return report

    def _send(self) -> Report | None:
        ds, sync = self._trainer.args.ds, self._sync
        model, held_whole = self._trainer.actor.model.module, ds.zero_stage != 3 and ds.tensor_parallel_size == 1
        if sync:
            sync.policy.config = model.config
            sync.policy.model = model if held_whole and ds.ring_attn_size == 1 else None
        if held_whole:
            return sync.send(self._tensors()) if sync else None
        if self._manifest is None:  # a shard does not always know its tensor's shape
            self._manifest = [TensorSpec(name, each.dtype, tuple(each.shape)) for name, each in self._gathered()]
        if sync:
            return sync.send(self._gathered(), self._manifest)
        deque(self._gathered(), maxlen=0)
        return None

    def _tensors(self) -> dict[str, torch.Tensor]:
        model = self._trainer.actor.model.module
        saved = model.state_dict(keep_vars=True)
        return dict(model.named_parameters()) | {name: each for name, each in model.named_buffers() if name in saved}

    def _gathered(self) -> Iterator[tuple[str, torch.Tensor]]:
        split = self._trainer.args.ds.tensor_parallel_size > 1
        for name, tensor in self._tensors().items():
            if split:
                whole = deepspeed.module_inject.layers.GatherReplacedLayerParams(
                    [tensor], self._trainer.actor.model.module
                )
            else:
                whole = deepspeed.zero.GatheredParameters([tensor])
            with whole:
                yield name, tensor.data
