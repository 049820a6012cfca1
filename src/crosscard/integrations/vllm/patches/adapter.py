"""Gives a server with `--enable-lora` an adapter that has no file. Until a sync writes it, it adds nothing."""

import functools
import re
from types import ModuleType
from typing import Any

from crosscard.integrations import patching
from crosscard.integrations.vllm import adapter
from crosscard.integrations.vllm.opt_in import uses_crosscard
from crosscard.integrations.vllm.patches import probe_alone

PATCHES = ("adapter-name", "adapter-slot", "probe-alone")

_PROBE_NAME = re.compile(r"crosscard-probe-([0-9]{1,9})")


def install() -> None:
    patching.apply("adapter-name", _patch_front_end)
    patching.apply("adapter-slot", _patch_worker)
    probe_alone.install()


class _Names(dict[str, Any]):
    """A front end's adapters. It knows a probe by its name, and lists none."""

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or bool(_PROBE_NAME.fullmatch(str(name)))

    def __missing__(self, name: str) -> Any:
        if (found := _PROBE_NAME.fullmatch(str(name))) is None:
            raise KeyError(name)
        return adapter.request(name, adapter.probe_id(int(found[1])))


def _patch_front_end(module: ModuleType) -> None:
    construct = module.OpenAIServingModels.__init__

    @functools.wraps(construct)
    def __init__(models: Any, *args: Any, **kwargs: Any) -> None:
        construct(models, *args, **kwargs)
        config = getattr(models.engine_client, "vllm_config", None)
        if config is not None and config.lora_config and uses_crosscard(config):
            models.lora_requests = _Names(models.lora_requests | {adapter.NAME: adapter.request()})

    module.OpenAIServingModels.__init__ = __init__


def _patch_worker(module: ModuleType) -> None:
    workers, managers = module.WorkerLoRAManager, module.LRUCacheLoRAModelManager
    load, set_active, activate = workers._load_adapter, workers.set_active_adapters, managers.activate_adapter

    @functools.wraps(load)
    def _load_adapter(loras: Any, lora_request: Any) -> Any:
        from crosscard.integrations.vllm.adapter.layout import Layout

        lora_id, held = lora_request.lora_int_id, vars(loras._adapter_manager)
        slot, probe = held.get(adapter.SLOT), held.get(adapter.PROBE)
        if lora_id >= adapter.ID:
            owner = slot if lora_id == adapter.ID else probe if probe and probe.id == lora_id else None
            return (owner.layout if owner else Layout()).blank(lora_id, loras.lora_config.lora_dtype)
        if probe and lora_id in probe.others and not getattr(lora_request, "load_inplace", False):
            return probe.others[lora_id]
        return load(loras, lora_request)

    @functools.wraps(set_active)
    def set_active_adapters(loras: Any, requests: Any, *args: Any, **kwargs: Any) -> None:
        set_active(loras, requests, *args, **kwargs)
        if probe := vars(loras._adapter_manager).get(adapter.PROBE):
            probe.before_step({each.lora_int_id for each in requests if each})

    @functools.wraps(activate)
    def activate_adapter(manager: Any, lora_id: int) -> Any:
        slot = vars(manager).get(adapter.SLOT)
        if slot is None or lora_id in manager._active_adapters:
            return activate(manager, lora_id)
        with slot.filling(lora_id):
            return activate(manager, lora_id)

    workers._load_adapter, workers.set_active_adapters = _load_adapter, set_active_adapters
    managers.activate_adapter = activate_adapter
