"""What differs between CPU, CUDA and XPU: streams, events, memory and identity."""

import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from crosscard.errors import UsageError
from crosscard.sync.messages import Location

_MASKS = {"cuda": ("CUDA_VISIBLE_DEVICES",), "xpu": ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"), "cpu": ()}

Event = torch.Event | None
"""A point in a card's queue of work. None on the CPU, where work is done when its call returns."""


class CardMemory(NamedTuple):
    """A card's memory in bytes, as this process sees it."""

    total: int
    """The card's size, or the share of it to which the allocator has been limited."""
    usable: int
    """What this process's allocator holds or could still take."""
    peak: int


def reached(event: Event) -> bool:
    return event is None or event.query()


class Device:
    """The CPU or one card, behind the same calls."""

    def __init__(self, where: torch.device | str) -> None:
        where = torch.device(where)
        if where.type not in _MASKS:
            raise UsageError(f"The weights are on {where}. crosscard syncs weights on xpu, cuda or cpu.")
        self.is_card = where.type != "cpu"
        if self.is_card and where.index is None:
            where = torch.device(where.type, torch.accelerator.current_device_index())
        self.where = where
        self._module: Any = torch.get_device_module(where.type)
        self._streams: dict[str, torch.Stream] = {}

    def current(self) -> contextlib.AbstractContextManager[Any]:
        return torch.accelerator.device_index(self.where.index) if self.is_card else contextlib.nullcontext()

    def record_event(self) -> Event:
        """The end of the work queued so far on the current stream."""
        if not self.is_card:
            return None
        event = torch.Event(self.where)
        event.record()
        return event

    def wait_event(self, event: Event) -> None:
        """Make later work on the current stream wait for `event`."""
        if event is not None:
            event.wait()

    def side_stream(self, after: Event, name: str = "transfers") -> contextlib.AbstractContextManager[Any]:
        """Queue transfers on a stream of their own, so that they overlap the kernels."""
        if not self.is_card:
            return contextlib.nullcontext()
        if name not in self._streams:
            self._streams[name] = torch.Stream(self.where)
        stream = self._streams[name]
        if after is not None:
            stream.wait_event(after)
        return stream

    def empty(self, size: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        with torch.inference_mode(False):  # a later call may write it outside inference mode
            return torch.empty(size, dtype=dtype, device=self.where)

    def table(self, values: NDArray[Any]) -> torch.Tensor:
        """`values` on the device. Addresses come as uint64, since those of an XPU can exceed 2^63."""
        return torch.from_numpy(values.view(np.int64) if values.dtype == np.uint64 else values).to(self.where)

    def host_empty(self, size: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        """Host memory that this device copies to and from without blocking."""
        with torch.inference_mode(False):
            return torch.empty(size, dtype=dtype, device="cpu", pin_memory=self.is_card)

    def memory(self) -> CardMemory:
        stats = self._module.memory_stats_as_nested_dict(self.where)
        peak = stats["allocated_bytes"]["all"]["peak"]
        # torch 2.9 has no such limit on XPU.
        share = getattr(self._module, "get_per_process_memory_fraction", lambda _: 1.0)(self.where)
        try:
            free, total = self._module.mem_get_info(self.where)
        except RuntimeError:  # some Arc drivers cannot say, and a role has its card to itself
            total = int(self._module.get_device_properties(self.where).total_memory * share)
            return CardMemory(total, total, peak)
        return CardMemory(int(total * share), free + stats["reserved_bytes"]["all"]["current"], peak)

    def free_memory(self) -> int:
        """The card's memory that nobody holds. Some Intel drivers call all of it free."""
        memory = self.memory()
        return max(0, min(memory.usable, memory.total) - int(self._module.memory_reserved(self.where)))

    def location(self) -> Location:
        count = self._module.device_count() if self.is_card else 0
        visible = tuple(str(self._module.get_device_properties(index).uuid) for index in range(count))
        return Location(
            pid=os.getpid(),
            host=Path("/proc/sys/kernel/random/boot_id").read_text().strip(),  # the same in every container of a host
            device=self.where.type,
            card=visible[self.where.index] if visible else None,
            visible=visible,
            mask=" ".join(f"{name}={os.environ[name]}" for name in _MASKS[self.where.type] if name in os.environ),
            nccl_host=os.environ.get("NCCL_HOSTID"),
        )
