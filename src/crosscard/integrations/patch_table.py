"""Every change that crosscard makes to the code of vLLM and TRL. docs/vllm.md and docs/trl.md list the same."""

from typing import Literal, NamedTuple

Package = Literal["vllm", "sglang", "trl", "verl", "openrlhf"]


class Patch(NamedTuple):
    """One change to another package's code."""

    package: Package
    modules: tuple[str, ...]
    """Where the target lives. Several are the places that it has had in different releases."""
    targets: tuple[str, ...]
    """The attributes of that module which the patch replaces or relies on."""
    reason: str
    versions: str
    """The releases that need it, among those that were checked."""
    if_missing: Literal["refuse", "stop", "avoid", "report"]
    """`refuse` any sync, `stop` the server from starting, `avoid` what needs it, or only `report` it."""


_ALL_VLLM = "0.14 to 0.36"
_ALL_TRL = "1.11 to 1.20"

PATCHES = {
    "sglang-front-end": Patch(
        "sglang",
        ("sglang.srt.managers.tokenizer_manager",),
        (
            "TokenizerManager.plugin_weight_update",
            "TokenizerManager.pause_generation",
            "TokenizerManager.continue_generation",
            "TokenizerManager.abort_request",
            "TokenizerManager.is_pause",
            "TokenizerManager._async_dispatch_to_scheduler",
            "TokenizerManager._update_weight_version_if_provided",
        ),
        "The front end commits a version in one request, and refuses to resume while the weights are incomplete.",
        "1.0.1",
        "refuse",
    ),
    "sglang-scheduler": Patch(
        "sglang",
        ("sglang.srt.managers.scheduler",),
        (
            "SchedulerWeightUpdaterManager.plugin_weight_update",
            "Scheduler.continue_generation",
            "Scheduler.flush_cache",
            "Scheduler.record_weight_version_change",
        ),
        "Each rank takes calls outside an update session, and stays paused while any rank's weights are incomplete.",
        "1.0.1",
        "refuse",
    ),
    "drain": Patch(
        "vllm",
        ("vllm.v1.core.sched.scheduler",),
        (
            "Scheduler.set_pause_state",
            "Scheduler.pause_state",
            "Scheduler.get_num_unfinished_requests",
            "Scheduler.schedule",
            "PauseState.UNPAUSED",
            "PauseState.PAUSED_NEW",
            "RequestStatus.PREEMPTED",
        ),
        "A `wait` pause must finish preempted requests too, or their responses span two versions.",
        "0.21 to 0.36",
        "refuse",
    ),
    "resume-guard": Patch(
        "vllm",
        ("vllm.v1.engine.core",),
        ("EngineCore.resume_scheduler", "EngineCore.collective_rpc"),
        "A server whose weights are incomplete, or whose memory sleeps, must stay paused, whoever resumes it.",
        "0.21 to 0.36",
        "refuse",
    ),
    "commit": Patch(
        "vllm",
        ("vllm.v1.engine.core",),
        (
            "EngineCore.collective_rpc",
            "EngineCore.pause_scheduler",
            "EngineCore.is_scheduler_paused",
            "EngineCore.resume_scheduler",
            "EngineCore.reset_prefix_cache",
            "EngineCore.reset_encoder_cache",
            "EngineCoreProc._handle_client_request",
            "EngineCoreProc.has_work",
        ),
        "The engine commits a version in one call, and shows its number. Without this, a commit takes five requests.",
        "0.21 to 0.36",
        "avoid",
    ),
    "front-end-resume-guard": Patch(
        "vllm",
        ("vllm.v1.engine.async_llm",),
        ("AsyncLLM.resume_generation", "AsyncLLM.collective_rpc"),
        "A server that pauses in its front end must also stay paused while its weights are incomplete.",
        "0.14",
        "refuse",
    ),
    "rpc-guard": Patch(
        "vllm",
        ("vllm.entrypoints.serve.rpc.api_router", "vllm.entrypoints.serve.dev.rpc.api_router"),
        ("engine_client",),
        "`/collective_rpc` must not reach the worker methods that load weights from anywhere.",
        _ALL_VLLM,
        "refuse",
    ),
    "sleep": Patch(
        "vllm",
        ("vllm.v1.worker.worker_base",),
        ("WorkerWrapperBase.__getattr__",),
        "A sync must know when the weights are asleep or discarded.",
        _ALL_VLLM,
        "refuse",
    ),
    "loaded": Patch(
        "vllm",
        ("vllm.v1.worker.worker_base",),
        ("WorkerWrapperBase.__getattr__",),
        "Copies of the weights that a forward pass makes can be renewed only if the model was seen before its first.",
        _ALL_VLLM,
        "report",
    ),
    "backend-calls": Patch(
        "vllm",
        ("vllm.v1.worker.worker_base",),
        ("WorkerWrapperBase.__getattr__",),
        "The backend needs its worker, and calls that carry a reply.",
        "0.21 to 0.36",
        "stop",
    ),
    "adapter-name": Patch(
        "vllm",
        ("vllm.entrypoints.openai.models.serving", "vllm.entrypoints.openai.serving_models"),
        ("OpenAIServingModels.__init__",),
        "With `--enable-lora`, a request must be able to name the synced adapter. Without this, adapters are merged.",
        "0.21 to 0.31",
        "avoid",
    ),
    "adapter-slot": Patch(
        "vllm",
        ("vllm.lora.worker_manager",),
        (
            "WorkerLoRAManager._load_adapter",
            "WorkerLoRAManager.set_active_adapters",
            "LRUCacheLoRAModelManager.activate_adapter",
        ),
        "The synced adapter has no file, and must come back from an eviction as it was last written.",
        "0.21 to 0.31",
        "avoid",
    ),
    "probe-alone": Patch(
        "vllm",
        ("vllm.v1.core.sched.scheduler",),
        ("Scheduler.add_request", "Scheduler.schedule"),
        "The proof that an adapter acts must decode one request alone, however busy the server is.",
        _ALL_VLLM,
        "avoid",
    ),
    "offset-variable": Patch(
        "vllm",
        ("vllm.envs",),
        ("environment_variables",),
        "`VLLM_XPU_DEVICE_OFFSET` must key the compile cache, whose code names a card.",
        _ALL_VLLM,
        "stop",
    ),
    "device-offset": Patch(
        "vllm",
        ("vllm.v1.worker.xpu_worker",),
        ("XPUWorker.init_device",),
        "Under `VLLM_XPU_DEVICE_OFFSET`, a worker must bind a later card than its rank.",
        _ALL_VLLM,
        "stop",
    ),
    "first-rank": Patch(
        "vllm",
        ("vllm.distributed.parallel_state",),
        ("is_local_first_rank", "_WORLD"),
        "vLLM logs once-only messages from local rank 0, which under an offset no worker is.",
        _ALL_VLLM,
        "report",
    ),
    "masks-variable": Patch(
        "vllm",
        ("vllm.envs",),
        ("environment_variables",),
        "`CROSSCARD_WORKER_MASKS` must key the compile cache, as other code names cards that a masked worker lacks.",
        _ALL_VLLM,
        "stop",
    ),
    "engine-masks": Patch(
        "vllm",
        ("vllm.v1.engine.utils",),
        ("get_mp_context",),
        "Under `CROSSCARD_WORKER_MASKS`, each engine must start with its share of the cards.",
        _ALL_VLLM,
        "stop",
    ),
    "worker-masks": Patch(
        "vllm",
        ("vllm.v1.executor.multiproc_executor",),
        ("get_mp_context",),
        "Under `CROSSCARD_WORKER_MASKS`, each worker must start under its own mask.",
        _ALL_VLLM,
        "stop",
    ),
    "masked-device": Patch(
        "vllm",
        ("vllm.v1.worker.xpu_worker",),
        ("XPUWorker.init_device",),
        "A worker under its own mask must bind `xpu:0`, whatever its rank.",
        _ALL_VLLM,
        "stop",
    ),
    "trl-client": Patch(
        "trl",
        ("trl.generation.vllm_client",),
        (
            "VLLMClient.__init__",
            "VLLMClient.check_server",
            "VLLMClient.init_communicator",
            "VLLMClient.update_named_params",
            "VLLMClient.weight_update",
            "VLLMClient.reset_prefix_cache",
            "VLLMClient.close_communicator",
        ),
        "Weights must travel through crosscard, and replies be read by the server's version of vLLM.",
        _ALL_TRL,
        "refuse",
    ),
    "trl-trainer": Patch(
        "trl",
        ("trl.trainer.base_trainer",),
        ("_BaseTrainer.__init__", "_BaseTrainer.log"),
        "A trainer must take the launcher's server, keep off `DataParallel`, and log the sync's metrics.",
        _ALL_TRL,
        "refuse",
    ),
    "trl-lora": Patch(
        "trl",
        ("trl.generation.vllm_generation",),
        ("VLLMGeneration.sync_weights",),
        "A PEFT model must be sent as it is, without TRL's merge, and generation must name its adapter.",
        _ALL_TRL,
        "report",
    ),
    "trl-without-vllm": Patch(
        "trl",
        ("trl.generation.vllm_generation",),
        ("is_vllm_available",),
        "TRL's modules must do without vLLM beside them, and without their own `WeightTransferClient`.",
        _ALL_TRL,
        "report",
    ),
    "device-map": Patch(
        "trl",
        ("transformers.modeling_utils",),
        ("PreTrainedModel.from_pretrained",),
        "An automatic device map must keep off the server's cards.",
        _ALL_TRL,
        "refuse",
    ),
    "verl-replica": Patch(
        "verl",
        ("verl.workers.rollout.vllm_rollout.vllm_async_server",),
        (
            "vLLMReplica.launch_servers",
            "vLLMHttpServer._get_worker_extension_cls",
            "vLLMHttpServer.release_kv_cache",
            "vLLMHttpServer.resume_kv_cache",
            "vLLMHttpServer.clear_kv_cache",
            "vLLMHttpServer.set_global_steps",
            "RolloutMode.STANDALONE",
        ),
        "A standalone replica's vLLM workers must be receivers, and keep their weights between syncs.",
        "0.9.1",
        "refuse",
    ),
    "verl-adapter": Patch(
        "verl",
        ("verl.workers.rollout.vllm_rollout.vllm_rollout",),
        ("ServerAdapter.update_weights",),
        "verl must not forward weights to workers that have them already.",
        "0.9.1",
        "refuse",
    ),
    "verl-trainer": Patch(
        "verl",
        ("verl.workers.engine_workers",),
        ("ActorRolloutRefWorker.init_model",),
        "The first sync needs a second pass over the weights, as the first gives their manifest.",
        "0.9.1",
        "refuse",
    ),
    "openrlhf-engine": Patch(
        "openrlhf",
        ("openrlhf.trainer.ray.vllm_engine",),
        ("RolloutRayActor.__ray_actor_class__", "create_vllm_engines"),
        "An engine's vLLM workers must be receivers, and its actor relay their answers.",
        "0.11.2",
        "refuse",
    ),
    "openrlhf-actors": Patch(
        "openrlhf",
        ("openrlhf.trainer.ray.launcher",),
        ("RayActorGroup.async_init_model_from_pretrained",),
        "The policy's actors are other processes, which must be patched before they make a trainer.",
        "0.11.2",
        "refuse",
    ),
    "openrlhf-trainer": Patch(
        "openrlhf",
        ("openrlhf.trainer.ray.ppo_actor",),
        ("ActorPPOTrainer._init_vllm_sync_group", "ActorPPOTrainer.broadcast_to_vllm", "logger"),
        "Weights must travel through crosscard, with no process group between trainer and engines.",
        "0.11.2",
        "refuse",
    ),
}
