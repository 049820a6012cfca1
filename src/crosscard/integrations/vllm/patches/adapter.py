"""Gives a server with `--enable-lora` an adapter that has no file. Until a sync writes it, it adds nothing."""

import functools
from types import ModuleType
from typing import Any

from crosscard.integrations import patching
from crosscard.integrations.vllm import adapter
from crosscard.integrations.vllm.opt_in import uses_crosscard

PATCHES = ("adapter-name", "adapter-slot")


def install() -> None:
    patching.apply("adapter-name", _patch_front_end)
    patching.apply("adapter-slot", _patch_worker)


def _patch_front_end(module: ModuleType) -> None:
    construct = module.OpenAIServingModels.__init__

    @functools.wraps(construct)
    def __init__(models: Any, *args: Any, **kwargs: Any) -> None:
        construct(models, *args, **kwargs)
        config = getattr(models.engine_client, "vllm_config", None)
        if config is not None and config.lora_config and uses_crosscard(config):
            models.lora_requests[adapter.NAME] = adapter.request()

    module.OpenAIServingModels.__init__ = __init__


def _patch_worker(module: ModuleType) -> None:
    load, activate = module.WorkerLoRAManager._load_adapter, module.LRUCacheLoRAModelManager.activate_adapter

    @functools.wraps(load)
    def _load_adapter(loras: Any, lora_request: Any) -> Any:
        if lora_request.lora_int_id != adapter.ID:
            return load(loras, lora_request)
        from vllm.lora.lora_weights import LoRALayerWeights

        # vLLM takes no adapter without weights, so it gets some for a layer that no model has.
        unused = LoRALayerWeights.create_dummy_lora_weights(adapter.NAME, 1, 1, 1, loras.lora_config.lora_dtype, "cpu")
        return module.LoRAModel(adapter.ID, 1, {adapter.NAME: unused})

    @functools.wraps(activate)
    def activate_adapter(manager: Any, lora_id: int) -> Any:
        slot = vars(manager).get(adapter.SLOT)
        if slot is None or lora_id in manager._active_adapters:
            return activate(manager, lora_id)
        with slot.filling(lora_id):
            return activate(manager, lora_id)

    module.WorkerLoRAManager._load_adapter = _load_adapter
    module.LRUCacheLoRAModelManager.activate_adapter = activate_adapter
