"""Stands in for verl's hardware: a platform whose cards are the CPU. VERL_USE_EXTERNAL_MODULES names it."""

from types import SimpleNamespace

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry, set_platform

_card = SimpleNamespace(
    **{name: getattr(torch.cpu, name) for name in torch.cpu.__all__},
    **dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"], lambda: 0),
    empty_cache=lambda: None,
    mem_get_info=lambda: (1, 1),
    get_device_name=lambda: "CPU",
    get_rng_state=torch.get_rng_state,
    manual_seed=torch.manual_seed,
)


@PlatformRegistry.register(platform="cpu")
class CPU(PlatformCUDA):
    device_name = "cpu"
    device_module = _card

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def is_ipc_supported(self):
        return False

    def set_allocator_settings(self, settings):
        pass


def _init_process_group(backend=None, *args, _init=torch.distributed.init_process_group, **kwargs):
    """verl names one backend for the CPU and one for the card, and torch refuses the same device twice."""
    return _init("cpu:gloo" if backend == "cpu:gloo,cpu:gloo" else backend, *args, **kwargs)


torch.distributed.init_process_group = _init_process_group
set_platform(CPU())
