"""The checkpoint engine. The trainer's rank 0 sends, and the engines beside the servers only say where those are."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import torch
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry

from crosscard.errors import UsageError
from crosscard.integrations import patching
from crosscard.integrations.trl import metrics
from crosscard.integrations.verl import BACKEND
from crosscard.integrations.vllm.actors.client import ActorSync
from crosscard.integrations.vllm.actors.options import Options
from crosscard.sync.format.manifest import TensorSpec

Stream = Iterable[tuple[str, torch.Tensor]]


@CheckpointEngineRegistry.register(BACKEND)
class CrosscardCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """`options` are verl's `engine_kwargs.crosscard`. There are no buckets."""

    wire_format = BACKEND
    read_weights: Callable[[], Stream]
    """Starts another pass over the trainer's weights. The patch `verl-trainer` sets it, and the next."""
    config: Any = None

    def __init__(self, bucket_size: int, is_master: bool = False, **options: Any) -> None:
        self._options, self._is_master = Options.parse(options), is_master
        self._server: Any = None
        self._sync: ActorSync | None = None
        self._manifest: list[TensorSpec] | None = None

    def attach(self, server: Any) -> None:
        """Tell an engine on the rollout's side the actor of its replica."""
        self._server = server

    def prepare(self) -> dict[str, Any]:
        return {"server": self._server, "sends": self._is_master}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        servers = [each["server"] for each in metadata[actor_wg_world_size:]]
        if any(server is None for server in servers):
            raise UsageError(
                "The checkpoint engine crosscard feeds standalone vLLM replicas, without prefill-decode "
                "disaggregation, and one of these is not that, or started without crosscard's plugin. Set "
                "rollout.name=vllm, and check that VERL_USE_EXTERNAL_PLUGINS allows crosscard."
            )
        if refusal := patching.refusal(patching.settled("verl")):
            raise UsageError(refusal)
        servers = list(dict.fromkeys(servers))
        return {"servers": [servers if each["sends"] else None for each in metadata[:actor_wg_world_size]]}, {}

    def init_process_group(self, servers: list[Any] | None = None) -> None:
        """verl calls this before every sync. The connections, and so the deltas, last while the replicas do."""
        if self._sync and self._sync.actors == servers:
            return
        old, self._sync = self._sync, None
        if old:
            old.close()
        if servers:
            self._sync = ActorSync(servers, None, self._options)  # verl pauses and resumes

    def finalize(self) -> None:
        """Everything is kept for the next sync."""

    async def send_weights(self, weights: Stream, global_steps: int | None = None) -> dict[str, float]:
        if self._manifest is None:  # the servers work out their routes from it, before the first tensor
            self._manifest = [TensorSpec(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in weights]
            weights = self.read_weights()
        if self._sync is None:
            deque(weights, maxlen=0)  # rank 0 needs this rank in its gathers
            return {}
        self._sync.policy.config = self.config  # verl holds its servers paused, so they cannot be asked to generate
        metrics.record(self._sync.send(weights, self._manifest))
        self._sync.call_each("clear_kv_cache")
        if global_steps is not None:
            self._sync.call_each("set_global_steps", global_steps)
        return metrics.take()

    def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, torch.Tensor]] | None:
        """No weights pass through this process, and the patch `verl-adapter` has verl expect none."""
        return None
