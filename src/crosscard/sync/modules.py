"""The walk of a Module that runs before every sync. torch's own takes as long as a third of a sync."""

from functools import lru_cache
from typing import Any

import torch
from torch.nn import Module

_SAVING = ("state_dict", "_save_to_state_dict", "get_extra_state")


def state_of(model: Module) -> dict[str, torch.Tensor]:
    """The tensors of `model.state_dict(keep_vars=True)`."""
    if (state := plain_state_of(model)) is not None:
        return state
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}


def plain_state_of(model: Module, unless: tuple[type, ...] = ()) -> dict[str, torch.Tensor] | None:
    """The same, or None if a hook or a method has a say in what is saved, or a layer is of a kind in `unless`."""
    state: dict[str, torch.Tensor] = {}
    return state if _collect(model, "", state, unless) else None


def _collect(module: Any, prefix: str, state: dict[str, torch.Tensor], unless: tuple[type, ...]) -> bool:
    own, kind = module.__dict__, module.__class__
    if not _saves_plainly(kind, unless) or "state_dict" in own or "_save_to_state_dict" in own:
        return False
    if own["_state_dict_hooks"] or own["_state_dict_pre_hooks"]:
        return False
    for name, tensor in own["_parameters"].items():
        if tensor is not None:
            state[prefix + name] = tensor
    for name, tensor in own["_buffers"].items():
        if tensor is not None and name not in own["_non_persistent_buffers_set"]:
            state[prefix + name] = tensor
    for name, child in own["_modules"].items():
        if child is not None and not _collect(child, f"{prefix}{name}.", state, unless):
            return False
    return True


@lru_cache(1024)
def _saves_plainly(kind: type, unless: tuple[type, ...]) -> bool:
    barred = issubclass(kind, (torch.jit.ScriptModule, *unless))  # a scripted one keeps its tables elsewhere
    return not barred and all(getattr(kind, name) is getattr(Module, name) for name in _SAVING)
