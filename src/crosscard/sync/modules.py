"""Walks of a Module that run before every sync. torch's own take as long as a third of a sync."""

from functools import lru_cache
from typing import Any

import torch
from torch.nn import Module

_SAVING = ("state_dict", "_save_to_state_dict", "get_extra_state")


def kinds_in(model: Module) -> set[type]:
    """The types of `model.modules()`."""
    modules, seen = [model], {id(model), id(None)}
    for module in modules:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)  # type: ignore[arg-type]
    return set(map(type, modules))


def state_of(model: Module) -> dict[str, torch.Tensor]:
    """The tensors of `model.state_dict(keep_vars=True)`."""
    state: dict[str, torch.Tensor] = {}
    if _collect(model, "", state):
        return state
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)}


def _collect(module: Any, prefix: str, state: dict[str, torch.Tensor]) -> bool:
    """False if a hook or a method has a say in what is saved."""
    own, kind = module.__dict__, module.__class__
    if not _saves_plainly(kind) or "state_dict" in own or "_save_to_state_dict" in own:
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
        if child is not None and not _collect(child, f"{prefix}{name}.", state):
            return False
    return True


@lru_cache(1024)
def _saves_plainly(kind: type) -> bool:
    scripted = issubclass(kind, torch.jit.ScriptModule)  # whose tables are kept elsewhere
    return not scripted and all(getattr(kind, name) is getattr(Module, name) for name in _SAVING)
