"""The patches of OpenRLHF. The driver applies them, and has the policy's actors do so before they make trainers."""

import functools
from types import ModuleType
from typing import Any

import ray

from crosscard.errors import UsageError
from crosscard.integrations import patching
from crosscard.integrations.openrlhf.broadcast import Broadcast
from crosscard.integrations.vllm.actors.options import Options

_options = Options()


def install(options: Options) -> None:
    global _options
    _options = options
    patching.apply_now("openrlhf-engine", _patch_engine)
    patching.apply_now("openrlhf-actors", _patch_actors)
    patching.apply_now("openrlhf-trainer", _patch_trainer)
    if refusal := patching.refusal(patching.states("openrlhf")):
        raise UsageError(refusal)


def _install_in(actor: object, options: Options) -> None:
    install(options)


def _patch_engine(module: ModuleType) -> None:
    from crosscard.integrations.openrlhf.engine import CrosscardRolloutActor

    vars(module)["RolloutRayActor"] = ray.remote(CrosscardRolloutActor)


def _patch_actors(module: ModuleType) -> None:
    init = module.RayActorGroup.async_init_model_from_pretrained

    @functools.wraps(init)
    def async_init_model_from_pretrained(group: Any, *args: Any, **kwargs: Any) -> list[Any]:
        # An actor runs one caller's calls in order. The caller waits for these too, and so sees a refusal.
        policy = [actor for actor in group._actor_handlers if hasattr(actor, "broadcast_to_vllm")]
        installs = [actor.__ray_call__.remote(_install_in, _options) for actor in policy]
        return [*init(group, *args, **kwargs), *installs]

    module.RayActorGroup.async_init_model_from_pretrained = async_init_model_from_pretrained


def _patch_trainer(module: ModuleType) -> None:
    kind, log = module.ActorPPOTrainer, module.logger
    init, broadcast = kind.__init__, kind.broadcast_to_vllm

    @functools.wraps(init)
    def __init__(trainer: Any, *args: Any, **kwargs: Any) -> None:
        trainer._crosscard = Broadcast(trainer, _options)
        init(trainer, *args, **kwargs)
        if trainer.use_cuda_ipc:
            log.warning("The engines share the trainer's cards, so OpenRLHF syncs by CUDA IPC, and not by crosscard.")

    @functools.wraps(broadcast)
    def broadcast_to_vllm(trainer: Any) -> None:
        if trainer.use_cuda_ipc:
            broadcast(trainer)
        elif report := trainer._crosscard.send():
            facts = report.version, report.mode, report.wire_bytes / 1e6, report.dense_bytes / 1e6, report.seconds
            log.info("crosscard sent version %d (%s): %.3g of %.3g MB in %.3g s", *facts)

    kind.__init__, kind.broadcast_to_vllm = __init__, broadcast_to_vllm
    kind._init_vllm_sync_group = lambda trainer, backend: trainer._crosscard.connect()
