"""A PEFT model's weights with its adapters merged in, computed without changing the model."""

from collections.abc import Iterator
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from peft import PeftMixedModel, PeftModel
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import ModulesToSaveWrapper

from crosscard.errors import UsageError
from crosscard.integrations.peft.merge_layer import PeftMerge, layer_recipes
from crosscard.sync.codec.recipe import Recipe
from crosscard.sync.sender.derived import DerivedWeights, Recipes
from crosscard.sync.weights import is_sharded, memory_of

_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "token_adapter")


class MergedWeights(DerivedWeights):
    """Maps the base model's names to its tensors with the active adapters merged in, bit for bit as PEFT merges them.

    Make one, keep it, and give it to each `send`: it follows the model, and computes a tensor only when asked. The
    sender keeps a copy of the last adapter in place of a snapshot, and only a checksum of each frozen tensor.

    To leave names out or change them, send `weights.renamed(name_of)`, where `name_of` gives the new name or None.
    For a `Source` of such weights, that is `Source(source.derived.renamed(name_of))`. A dict or a stream made from the
    items has the same values, but computes every tensor and needs a snapshot.

    It gives what the model's forward pass computes, also where PEFT's merge does not: disabled adapters are left out,
    and an adapter on one of two tied layers changes only that one. With FSDP2, every rank must ask for each tensor.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"MergedWeights was given a {type(model).__name__}. Pass the PEFT model.")
        self.model = model
        self._read()

    def recipes(self) -> Recipes:
        if not self._structure.is_current():
            self._read()
        return self._recipes

    def _read(self) -> None:
        structure = _Structure(self.model)
        first: dict[object, Recipe] = {}
        self._recipes = Recipes({name: first.setdefault(_tie(each), each) for name, each in _walk(self.model, "")})
        self._structure = structure


class _Structure:
    """All that the recipes depend on. It is checked before every sync, in a fraction of the time of a walk."""

    def __init__(self, model: torch.nn.Module) -> None:
        modules: list[Any] = list(model.modules())
        self._sharded = [module for module in modules if hasattr(type(module), "reshard")]
        self._reshard()
        self._tables = [table for each in modules for table in (each._modules, each._parameters, each._buffers)]
        self._parameters = list(model.parameters())
        self._whole = [each for each in self._parameters if not is_sharded(each)]
        self._layers = [vars(module) for module in modules if isinstance(module, BaseTunerLayer | ModulesToSaveWrapper)]
        self._members, self._settings = self._read_members(), self._read_settings()

    def is_current(self) -> bool:
        self._reshard()
        members = self._read_members()
        same = len(members) == len(self._members) and all(map(is_, members, self._members))
        return same and self._read_settings() == self._settings

    def _reshard(self) -> None:
        """A forward pass can leave FSDP2's gathered copies in the parameters' place. `state_dict` does this too."""
        for module in self._sharded:
            module.reshard()

    def _read_members(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, filter(None, self._tables))))

    def _read_settings(self) -> list[object]:
        settings: list[object] = list(map(attrgetter("requires_grad"), self._parameters))
        settings += map(torch.Tensor.data_ptr, self._whole)  # a move can make or break a tie
        for layer in self._layers:
            active = layer.get("_active_adapter")
            settings += (
                tuple(active) if isinstance(active, list) else active,
                layer.get("_disable_adapters"),
                *layer.get("merged_adapters", ()),
                tuple(layer.get("scaling", {}).items()),
            )
        return settings


def _walk(module: Any, prefix: str, trained: bool = False) -> Iterator[tuple[str, Recipe]]:
    """The tensors of the model that `merge_and_unload` would leave. `trained` overrules `requires_grad`."""
    module = _unwrapped(module)
    if isinstance(module, ModulesToSaveWrapper):
        active = [] if module.disable_adapters else module.active_adapters
        saved = [module.modules_to_save[name] for name in active if name in module.modules_to_save]
        yield from _walk(saved[0] if saved else module.original_module, prefix, trained=True)
        return
    base = module.get_base_layer() if isinstance(module, BaseTunerLayer) else module
    _refuse_quantised(base, prefix)
    recipes = {
        name: Recipe(parameter, frozen=not (trained or parameter.requires_grad))
        for name, parameter in base._parameters.items()
        if parameter is not None
    }
    if base is not module:
        recipes |= layer_recipes(module, prefix.removesuffix("."), recipes)
    for name, buffer in base._buffers.items():
        if buffer is not None and name not in base._non_persistent_buffers_set:
            recipes[name] = Recipe(buffer)
    yield from ((prefix + name, recipe) for name, recipe in recipes.items())
    for name, child in base._modules.items():
        if child is not None:
            yield from _walk(child, f"{prefix}{name}.", trained)


def _unwrapped(module: Any) -> Any:
    while True:
        if isinstance(module, PeftModel) and module.active_peft_config.is_prompt_learning:
            method = type(module.active_peft_config).__name__
            raise UsageError(f"A {method} trains a prompt, which cannot be merged into the weights. Use LoRA.")
        if isinstance(module, PeftModel | PeftMixedModel):
            module = module.base_model
        elif isinstance(module, BaseTuner):
            module = module.model
        elif isinstance(module, _PARALLEL):
            module = module.module
        elif wrapped := [name for name in _WRAPPED if name in module._modules]:
            module = module._modules[wrapped[0]]
        else:
            return module


def _refuse_quantised(module: torch.nn.Module, prefix: str) -> None:
    kind = type(module)
    libraries = {type(each).__module__.partition(".")[0] for each in (module, *module._parameters.values())}
    if libraries & {"bitsandbytes", "torchao"} or hasattr(module, "qweight"):
        raise UsageError(
            f"{prefix.removesuffix('.')!r} is quantised ({kind.__module__}.{kind.__name__}), so an adapter cannot be "
            "merged into it exactly. Send the adapter alone: serve with --enable-lora, and use lora='adapter'."
        )


def _tie(recipe: Recipe) -> object:
    """Equal for recipes with one result. An embedding and an output layer can share one adapter, transposed."""
    terms = tuple((frozenset(map(memory_of, (term.left, term.right))), term.scale) for term in recipe.terms)
    compute: object = recipe.compute
    if isinstance(compute, PeftMerge) and hasattr(compute.layer, "trainable_tokens_delta"):
        compute = id(compute.layer.trainable_tokens_delta)
    return memory_of(recipe.base), recipe.base.shape, recipe.base.stride(), terms, compute
