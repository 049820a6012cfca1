"""Gives a server with `--enable-lora` an adapter that has no file. Until a sync writes it, it adds nothing."""

from collections.abc import Callable
from typing import Any

from crosscard.integrations.patching import ALL_VLLM, Patch
from crosscard.integrations.vllm import adapter
from crosscard.integrations.vllm.opt_in import uses_crosscard
from crosscard.integrations.vllm.patches.core import ENGINE
from crosscard.integrations.vllm.patches.probe_alone import PROBE_ALONE

NAME = Patch(
    "adapter-name",
    "vllm",
    ("vllm.entrypoints.openai.models.serving", "vllm.entrypoints.openai.serving_models"),
    "With `--enable-lora`, a request must be able to name the synced adapter, or the base without it.",
    ALL_VLLM,
    "report",
)
POLICY = Patch(
    "adapter-policy",
    "vllm",
    ("vllm.v1.engine.core",),
    "A request that names no adapter must get the synced one. Without this, adapters are merged.",
    ALL_VLLM,
    "avoid",
)
SLOT = Patch(
    "adapter-slot",
    "vllm",
    ("vllm.lora.worker_manager",),
    "The synced adapter has no file, and must come back from an eviction as it was last written.",
    ALL_VLLM,
    "avoid",
)
NEEDED = (POLICY, SLOT, PROBE_ALONE)


@NAME.wraps("OpenAIServingModels.__init__")
def _name_adapters(construct: Callable[..., None], models: Any, *args: Any, **kwargs: Any) -> None:
    construct(*args, **kwargs)
    config = getattr(models.engine_client, "vllm_config", None)
    if config is not None and config.lora_config and uses_crosscard(config):
        models.lora_requests[adapter.NAME] = adapter.request()
        models.lora_requests[adapter.BASE] = adapter.request(adapter.BASE, adapter.BASE_ID)


@POLICY.wraps("EngineCore.preprocess_add_request")
def _choose_adapter(preprocess: Callable[..., Any], core: Any, request: Any) -> Any:
    asked, engine = request.lora_request, vars(core).get(ENGINE)
    if asked is not None and asked.lora_int_id == adapter.BASE_ID:
        request.lora_request = None
    if asked is not None or not (core.vllm_config.lora_config and uses_crosscard(core.vllm_config)):
        return preprocess(request)
    room = engine and engine.agent.of_workers.adapter
    # Where the agent is in the front end, an engine cannot know, and an adapter that is not in use adds nothing.
    if room.is_policy if room else not hasattr(core, "pause_scheduler"):
        request.lora_request = adapter.request()
        return preprocess(request)
    made = preprocess(request)
    if engine:
        engine.has_bare_requests = vars(made[0])[adapter.BARE] = True
    return made


@SLOT.wraps("WorkerLoRAManager._load_adapter")
def _load_adapter(load: Callable[..., Any], loras: Any, lora_request: Any) -> Any:
    from crosscard.integrations.vllm.adapter.layout import Layout

    lora_id, held = lora_request.lora_int_id, vars(loras._adapter_manager)
    slot, probe = held.get(adapter.SLOT), held.get(adapter.PROBE)
    if lora_id >= adapter.ID:
        owner = slot if lora_id == adapter.ID else probe if probe and probe.id == lora_id else None
        return (owner.layout if owner else Layout()).blank(lora_id, loras.lora_config.lora_dtype)
    if probe and lora_id in probe.others and not getattr(lora_request, "load_inplace", False):
        return probe.others[lora_id]
    return load(lora_request)


@SLOT.wraps("WorkerLoRAManager.set_active_adapters")
def _set_active_adapters(set_active: Callable[..., None], loras: Any, requests: Any, *args: Any, **kwargs: Any) -> None:
    set_active(requests, *args, **kwargs)
    if probe := vars(loras._adapter_manager).get(adapter.PROBE):
        probe.before_step({each.lora_int_id for each in requests if each})


@SLOT.wraps("LRUCacheLoRAModelManager.activate_adapter")
def _activate_adapter(activate: Callable[..., Any], manager: Any, lora_id: int) -> Any:
    slot = vars(manager).get(adapter.SLOT)
    if slot is None or lora_id in manager._active_adapters:
        return activate(lora_id)
    with slot.filling(lora_id):
        return activate(lora_id)
