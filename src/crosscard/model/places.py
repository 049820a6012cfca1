"""Notices when something other than a sync replaces a part of the server's model."""

from collections.abc import Collection
from itertools import chain
from operator import is_
from typing import Any

import torch

from crosscard.model.holdings import holdings, storage_of


def plain_name(name: str) -> str:
    """A server that takes LoRA adapters wraps its layers. This is the name that it would have without them."""
    return name.replace(".base_layer", "")


def live_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Every parameter and buffer, under each of its plain names."""
    named = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    return {plain_name(name): tensor for name, tensor in named}


def same_layout(one: torch.Tensor, other: torch.Tensor) -> bool:
    return (one.shape, one.stride(), one.dtype) == (other.shape, other.stride(), other.dtype)


class Places:
    """Where the model keeps its parameters, and those of its buffers that are named in `routed`."""

    def __init__(self, model: torch.nn.Module, routed: Collection[str]) -> None:
        self._model = model
        live = live_tensors(model)
        watched = {id(live[name]) for name in routed} | set(map(id, model.parameters()))
        self._views = {name: tensor.data for name, tensor in live.items() if id(tensor) in watched}
        self._tensors = list({id(live[name]): live[name] for name in self._views}.values())
        slots: list[tuple[Any, str, object]] = [
            (table, key, value)
            for module in model.modules()
            for table in (module._modules, module._parameters, module._buffers)
            for key, value in table.items()
            if id(value) in watched or isinstance(value, torch.nn.Module)
        ]
        self._slots = tuple(zip(*slots, strict=True))
        self._addresses = self._locate()

    def moved(self) -> bool:
        """This runs before every sync, so the loops stay in C."""
        tables, keys, values = self._slots
        return not all(map(is_, map(dict.get, tables, keys), values)) or self._locate() != self._addresses

    def lost(self) -> str | None:
        """A tensor that moved in a way that `carry_over` cannot follow."""
        live = live_tensors(self._model)
        homes: dict[int, int] = {}
        origins: dict[int, int] = {}
        left: dict[int, str] = {}
        for name, old in self._views.items():
            new = live.get(name)
            if new is None or not same_layout(old, new) or new.device != old.device:
                return name
            if not old.numel():
                continue
            here, there = storage_of(old), storage_of(new)
            if (
                not (here and there)
                or homes.setdefault(here, there) != there
                or origins.setdefault(there, here) != here
            ):
                return name  # freed, or tied otherwise than it was
            if here != there:
                left[here] = name
        added = (name for name, _ in self._model.named_parameters() if plain_name(name) not in self._views)
        still_read = (
            left[storage_of(each.tensor)] for each in holdings(self._model) if storage_of(each.tensor) in left
        )
        return next(added, None) or next(still_read, None)

    def carry_over(self) -> None:
        """Give each new tensor the values of the one that it replaced, which hold the last version."""
        live = live_tensors(self._model)
        with torch.inference_mode():  # in which any tensor can be written
            for name, old in self._views.items():
                if live[name].data_ptr() != old.data_ptr():
                    live[name].data.copy_(old)

    def _locate(self) -> list[list[Any]]:
        with torch._C.DisableTorchFunctionSubclass():
            return [list(map(torch.Tensor.data_ptr, self._tensors)), list(map(torch.Tensor.stride, self._tensors))]
