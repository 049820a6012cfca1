"""A vLLM worker imports this before it loads its model. From then on, its allocator takes at most CAP_GB."""

import os

import torch

_card = torch.get_device_module() if torch.accelerator.is_available() else None
if _card:
    _card.set_per_process_memory_fraction(
        min(1.0, float(os.environ["CAP_GB"]) * 1e9 / _card.get_device_properties(0).total_memory)
    )


class Extension:
    def memory(self):
        """In GB, the most that the allocator has held, and its cap as torch has it. Nothing on a CPU."""
        if not _card:
            return {}
        cap = _card.get_per_process_memory_fraction() * _card.get_device_properties(0).total_memory
        return {"peak": _card.max_memory_reserved() / 1e9, "cap": cap / 1e9}
