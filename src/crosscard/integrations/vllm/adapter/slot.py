"""Keeps the synced adapter through vLLM's evictions.

Its one copy is in a slot of the stacked weights, where a sync wrote it. To vLLM it is all zeros. So it is saved
to the host just before vLLM fills any slot, and put back whenever vLLM gives it one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from crosscard.errors import UsageError
from crosscard.integrations.vllm import adapter
from crosscard.integrations.vllm.adapter.layout import Layout
from crosscard.sync.format.route import Route


class Slot:
    """The synced adapter among the others of `loras`, which is a worker's `WorkerLoRAManager`."""

    def __init__(self, loras: Any) -> None:
        self._loras, self.manager = loras, loras._adapter_manager
        self._request = adapter.request()
        self.layout = Layout()
        self.in_use = False
        self._index = -1
        self._routes: list[Route] = []
        self._saved: list[torch.Tensor] | None = None
        vars(self.manager)[adapter.SLOT] = self

    def activate(self) -> None:
        """Have vLLM give the adapter a slot, as it would for a request."""
        try:
            self._loras.add_adapter(self._request)
        except RuntimeError as error:
            raise UsageError(f"vLLM has no slot for the adapter ({error!s:.200}). Raise --max-loras.") from error

    def open(self, layout: Layout) -> list[Route]:
        """The routes into the active slot, which holds nothing outside them."""
        if layout is not self.layout:
            self.forget()
            self.layout, self.in_use = layout, True
            self.activate()
        self._saved = None
        return self._routes

    def contents(self) -> list[Route]:
        """The adapter as it is held now, in its slot or on the host."""
        if adapter.ID in self.manager.lora_index_to_id or self._saved is None:
            return self._routes
        return [replace(route, destination=saved) for route, saved in zip(self._routes, self._saved, strict=True)]

    def erase(self) -> None:
        """Some kernels give a request with no adapter whatever the last slot holds."""
        if adapter.ID in self.manager.lora_index_to_id:
            with torch.inference_mode():
                for route in self._routes:
                    route.destination.zero_()

    def forget(self) -> None:
        """It touches no memory: vLLM empties the slot that it next gives the adapter."""
        self.layout, self.in_use, self._index, self._routes, self._saved = Layout(), False, -1, [], None
        self._loras.remove_adapter(adapter.ID)

    @contextmanager
    def filling(self, lora_id: int) -> Iterator[None]:
        """Around vLLM's filling of a slot with the adapter `lora_id`."""
        if self._saved is None:
            self._saved = [route.destination.to("cpu", copy=True) for route in self._routes]
        yield
        # vLLM 0.21 would go on using the old slots for a batch like the last.
        self.manager._last_mapping = None
        if lora_id == adapter.ID:
            if (index := self.manager.lora_index_to_id.index(lora_id)) != self._index:
                self._index, self._routes = index, [place.route(index) for place in self.layout.places]
            with torch.inference_mode():
                for route, values in zip(self._routes, self._saved, strict=False):  # a new layout has none saved
                    route.destination.copy_(values)


@contextmanager
def keeping_adapters(runner: Any, awake: bool) -> Iterator[None]:
    """vLLM 0.31 drops every adapter at the end of a weight update, and would read each again from a file that may have
    gone. This hands it back their host copies, from which it fills their slots anew.
    """
    if not getattr(runner, "lora_config", None):
        yield
        return
    manager = runner.lora_manager._adapter_manager
    held = manager._registered_adapters
    loaded, pinned = manager.list_adapters(), set(held.pinned_items)
    yield
    for lora_id, lora in loaded.items():
        if lora_id not in held:
            held[lora_id] = lora
    for lora_id in pinned if awake else ():
        manager.pin_adapter(lora_id)
