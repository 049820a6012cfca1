"""The verl plugin. Each of verl's processes imports it, and nothing changes until the backend is `crosscard`."""

import asyncio
import functools
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from crosscard.integrations.patching import Patch, after_import
from crosscard.integrations.verl import BACKEND

_SERVER_METHODS = ("_get_worker_extension_cls", "release_kv_cache", "resume_kv_cache", "clear_kv_cache")

REPLICA = Patch(
    "verl-replica",
    "verl",
    ("verl.workers.rollout.vllm_rollout.vllm_async_server",),
    "A standalone replica's vLLM workers must be receivers, and keep their weights between syncs.",
    "0.9.1",
    "refuse",
    needs=(*(f"vLLMHttpServer.{name}" for name in (*_SERVER_METHODS, "set_global_steps")), "RolloutMode.STANDALONE"),
)
ADAPTER = Patch(
    "verl-adapter",
    "verl",
    ("verl.workers.rollout.vllm_rollout.vllm_rollout",),
    "verl must not forward weights to workers that have them already.",
    "0.9.1",
    "refuse",
)
TRAINER = Patch(
    "verl-trainer",
    "verl",
    ("verl.workers.engine_workers",),
    "The first sync needs a second pass over the weights, as the first gives their manifest.",
    "0.9.1",
    "refuse",
    needs=("ActorRolloutRefWorker.init_model",),
)


@REPLICA.wraps("vLLMReplica.launch_servers")
async def _launch_servers(launch: Callable[[], Any], replica: Any) -> None:
    # Replicas on the trainer's own cards always take verl's `naive` path, and the others serve no policy.
    serves_policy = replica.rollout_mode.name == "STANDALONE" and not (
        replica.is_reward_model or replica.is_teacher_model
    )
    if replica.config.checkpoint_engine.backend != BACKEND or not serves_policy:
        return await launch()  # type: ignore[no-any-return]
    from crosscard.integrations.verl.server import server_class

    replica.server_class = server_class(replica)
    await launch()
    server = replica.servers[0]
    await asyncio.gather(*(worker.execute_checkpoint_engine.remote("attach", server) for worker in replica.workers))


@ADAPTER.wraps("ServerAdapter.update_weights")
async def _update_weights(update: Callable[..., Any], adapter: Any, *args: Any, **kwargs: Any) -> Any:
    return None if kwargs.get("wire_format") == BACKEND else await update(*args, **kwargs)


@TRAINER.changes  # with a plain function, as Ray pickles an actor's methods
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


for _patch in REPLICA, ADAPTER, TRAINER:
    _patch.apply()
after_import("verl.checkpoint_engine", _register)
