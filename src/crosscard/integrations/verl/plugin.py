"""The verl plugin. Each of verl's processes imports it, and nothing changes until the backend is `crosscard`."""

import asyncio
import functools
from importlib import import_module
from types import ModuleType
from typing import Any

from crosscard.integrations import patching
from crosscard.integrations.verl import BACKEND


def _patch_replica(module: ModuleType) -> None:
    launch, standalone = module.vLLMReplica.launch_servers, module.RolloutMode.STANDALONE

    @functools.wraps(launch)
    async def launch_servers(replica: Any) -> None:
        # Replicas on the trainer's own cards always take verl's `naive` path, and the others serve no policy.
        serves_policy = not (replica.is_reward_model or replica.is_teacher_model)
        if (
            replica.config.checkpoint_engine.backend != BACKEND
            or replica.rollout_mode != standalone
            or not serves_policy
        ):
            return await launch(replica)  # type: ignore[no-any-return]
        from crosscard.integrations.verl.server import server_class

        replica.server_class = server_class(replica)
        await launch(replica)
        server = replica.servers[0]
        await asyncio.gather(*(worker.execute_checkpoint_engine.remote("attach", server) for worker in replica.workers))

    module.vLLMReplica.launch_servers = launch_servers


def _patch_adapter(module: ModuleType) -> None:
    update = module.ServerAdapter.update_weights

    @functools.wraps(update)
    async def update_weights(adapter: Any, *args: Any, **kwargs: Any) -> Any:
        return None if kwargs.get("wire_format") == BACKEND else await update(adapter, *args, **kwargs)

    module.ServerAdapter.update_weights = update_weights


def _patch_trainer(module: ModuleType) -> None:
    init = module.ActorRolloutRefWorker.init_model

    @functools.wraps(init)
    def init_model(worker: Any) -> Any:
        result = init(worker)
        if getattr(engine := getattr(worker, "checkpoint_engine", None), "wire_format", None) == BACKEND:
            engine.read_weights = lambda: worker.actor.engine.get_per_tensor_param()[0]  # type: ignore[union-attr]
            engine.config = worker.actor.engine.model_config.hf_config  # type: ignore[union-attr]
        return result

    module.ActorRolloutRefWorker.init_model = init_model


def _register(module: ModuleType) -> None:
    import_module("crosscard.integrations.verl.engine")


patching.apply("verl-replica", _patch_replica)
patching.apply("verl-adapter", _patch_adapter)
patching.apply("verl-trainer", _patch_trainer)
patching.after_import("verl.checkpoint_engine", _register)
