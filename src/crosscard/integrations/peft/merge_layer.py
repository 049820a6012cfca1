"""The recipes for the tensors of one layer that PEFT has adapted."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer

from crosscard.errors import UsageError
from crosscard.sync.codec.recipe import Recipe, Term
from crosscard.sync.weights import whole


def layer_recipes(layer: Any, name: str, plain: Mapping[str, Recipe]) -> dict[str, Recipe]:
    """What becomes of the `plain` recipes of the base layer's parameters. Those that stay as they are are left out."""
    base, layers = layer.get_base_layer(), _nested(layer)
    if isinstance(base, torch.nn.MultiheadAttention):
        raise UsageError(f"{name!r} is an adapted MultiheadAttention, which PEFT merges only in place. Leave it out.")
    if all(each.merged and not each.disable_adapters for each in layers):
        # PEFT merges through `.data`, which no version counter shows.
        return {key: Recipe(recipe.base) for key, recipe in plain.items()}
    if len(layers) == 1 and type(layer) in (lora.Linear, lora.Embedding) and not layer.merged:
        held = layer.lora_A if type(layer) is lora.Linear else layer.lora_embedding_A
        adapters = [] if layer.disable_adapters else [each for each in layer.active_adapters if each in held]
        if "weight" in plain and not any(each in layer.lora_variant for each in adapters):
            return _sums(layer, name, adapters, plain)
    if all(isinstance(each, lora.LoraLayer) and not any(each.lora_bias.values()) for each in layers):
        touched = {getattr(each, "parameter_name", "weight") for each in layers}
        plain = {key: recipe for key, recipe in plain.items() if key in touched}
    if not plain:
        raise UsageError(f"The weight of {name!r} is not a parameter, so its adapter cannot be merged. Leave it out.")
    return {key: Recipe(recipe.base, compute=PeftMerge(layer, name, key)) for key, recipe in plain.items()}


def _sums(layer: Any, name: str, adapters: list[str], plain: Mapping[str, Recipe]) -> dict[str, Recipe]:
    """Plain LoRA. Each term rounds as `merge` does in that kind of layer."""
    if type(layer) is lora.Embedding:
        left, right = layer.lora_embedding_B, layer.lora_embedding_A
        terms = [Term(left[each], right[each], layer.scaling[each], transposed=True, rounded=True) for each in adapters]
    else:
        left, right = layer.lora_B, layer.lora_A
        terms = [
            Term(left[each].weight, right[each].weight, layer.scaling[each], layer.fan_in_fan_out) for each in adapters
        ]
    recipes = {"weight": Recipe(plain["weight"].base, tuple(terms), plain["weight"].frozen)}
    if biases := [(left[each].bias, layer.scaling[each]) for each in adapters if layer.lora_bias[each]]:
        if "bias" not in plain:
            raise UsageError(f"{name!r} has no bias for that of its adapter to be merged into. Set lora_bias=False.")
        recipes["bias"] = Recipe(plain["bias"].base, compute=partial(_add_biases, plain["bias"].base, biases))
    return recipes


def _add_biases(base: torch.Tensor, biases: list[tuple[torch.Tensor, float]]) -> torch.Tensor:
    merged = whole(base).clone()
    for bias, scale in biases:
        merged += whole(bias) * scale
    return merged


@dataclass(frozen=True, eq=False)
class PeftMerge:
    """Computes one parameter with PEFT's own `merge`, on a copy of the layer."""

    layer: Any
    name: str
    parameter: str

    def __call__(self) -> torch.Tensor:
        copy = _copy(self.layer, self.layer.get_base_layer())
        device = getattr(copy.get_base_layer(), self.parameter).device
        try:
            with torch.autocast(device.type, enabled=False):
                for layer in _nested(copy):
                    if layer.disable_adapters and layer.merged:
                        layer.unmerge()
                    elif not (layer.disable_adapters or layer.merged):
                        layer.merge()
        except NotImplementedError as error:
            raise UsageError(
                f"PEFT cannot merge the adapter of {self.name!r}: {error} Use plain LoRA or DoRA."
            ) from error
        result: torch.Tensor = getattr(copy.get_base_layer(), self.parameter).detach()
        return result


def _nested(layer: Any) -> list[Any]:
    return [layer, *_nested(layer.base_layer)] if isinstance(layer, BaseTunerLayer) else []


def _copy(module: Any, base: torch.nn.Module) -> Any:
    """A module that can be merged without harm. Only the parameters of `base` take memory; `deepcopy` follows hooks."""
    copy = object.__new__(type(module))
    vars(copy).update(
        {key: value.copy() if type(value) in (list, dict) else value for key, value in vars(module).items()}
    )
    vars(copy)["_parameters"] = dict(module._parameters)
    vars(copy)["_modules"] = {
        key: None if child is None else _copy(child, base) for key, child in module._modules.items()
    }
    for key, parameter in module._parameters.items():
        if parameter is not None:
            value = whole(parameter).detach()
            copy._parameters[key] = torch.nn.Parameter(value.clone() if module is base else value, requires_grad=False)
    return copy
