"""The patches of OpenRLHF. The driver applies them, and has the policy's actors do so before they make trainers."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from crosscard.errors import UsageError
from crosscard.integrations import patching
from crosscard.integrations.patching import Patch
from crosscard.integrations.vllm.actors.options import Options

_TRAINER = "openrlhf.trainer.ray.ppo_actor"

ENGINE = Patch(
    "openrlhf-engine",
    "openrlhf",
    ("openrlhf.trainer.ray.vllm_engine",),
    "An engine's vLLM workers must be receivers, and its actor relay their answers.",
    "0.11.2",
    "refuse",
    needs=("RolloutRayActor.__ray_actor_class__", "create_vllm_engines"),
)
ACTORS = Patch(
    "openrlhf-actors",
    "openrlhf",
    ("openrlhf.trainer.ray.launcher",),
    "The policy's actors are other processes, which must be patched before they make a trainer.",
    "0.11.2",
    "refuse",
)
TRAINER = Patch(
    "openrlhf-trainer",
    "openrlhf",
    (_TRAINER,),
    "Weights must travel through crosscard, with no process group between trainer and engines.",
    "0.11.2",
    "refuse",
    needs=("logger",),
)
_options = Options()


def install(options: Options) -> None:
    global _options
    _options = options
    for patch in ENGINE, ACTORS, TRAINER:
        patch.apply_now()
    if refusal := patching.refusal(patching.settled("openrlhf")):
        raise UsageError(refusal)


def _install_in(actor: object, options: Options) -> None:
    install(options)


@ENGINE.changes
def _replace_actor(module: ModuleType) -> None:
    import ray

    from crosscard.integrations.openrlhf.engine import CrosscardRolloutActor

    vars(module)["RolloutRayActor"] = ray.remote(CrosscardRolloutActor)


@ACTORS.wraps("RayActorGroup.async_init_model_from_pretrained")
def _init_models(init: Callable[..., list[Any]], group: Any, *args: Any, **kwargs: Any) -> list[Any]:
    # An actor runs one caller's calls in order. The caller waits for these too, and so sees a refusal.
    policy = [actor for actor in group._actor_handlers if hasattr(actor, "broadcast_to_vllm")]
    installs = [actor.__ray_call__.remote(_install_in, _options) for actor in policy]
    return [*init(*args, **kwargs), *installs]


@TRAINER.wraps("ActorPPOTrainer.__init__")
def _construct(init: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    from crosscard.integrations.openrlhf.broadcast import Broadcast

    trainer._crosscard = Broadcast(trainer, _options)
    init(*args, **kwargs)
    if trainer.use_cuda_ipc:
        log = import_module(_TRAINER).logger
        log.warning("The engines share the trainer's cards, so OpenRLHF syncs by CUDA IPC, and not by crosscard.")


@TRAINER.wraps("ActorPPOTrainer._init_vllm_sync_group")
def _connect(_: object, trainer: Any, backend: str) -> None:
    trainer._crosscard.connect()


@TRAINER.wraps("ActorPPOTrainer.broadcast_to_vllm")
def _broadcast_to_vllm(broadcast: Callable[[], None], trainer: Any) -> None:
    if trainer.use_cuda_ipc:
        broadcast()
    elif report := trainer._crosscard.send():
        facts = report.version, report.mode, report.wire_bytes / 1e6, report.dense_bytes / 1e6, report.seconds
        import_module(_TRAINER).logger.info("crosscard sent version %d (%s): %.3g of %.3g MB in %.3g s", *facts)
