"""A PEFT model's active LoRA adapter, in the form that a server holds it."""

import sys
from collections.abc import Callable, Iterator
from copy import deepcopy
from operator import attrgetter, is_
from typing import Any

import torch

from crosscard.integrations.peft.base import Base, Quantised
from crosscard.integrations.peft.copies import AdapterCopy
from crosscard.policy.adapter import A, AdapterTensors, B
from crosscard.sync.weights import is_sharded
from crosscard.trainer.scoring import language_model

NameOf = Callable[[str], str | None]
"""From a parameter's name in the base model to the name that it is sent under, or None if it stays behind."""

_REWRITES_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
"""Starts after which the server's base is of no use, and a merge is as good. Any other is left to the comparison."""
_PLAIN_FORWARD = ("VeloraLinearVariant", "MiCALinearVariant", "MiCAEmbeddingVariant")
"""Variants that change only how the adapter is trained."""
_read_choice = attrgetter("_active_adapter", "merged_adapters")  # as `active_adapters` runs Python
_is_trained = attrgetter("requires_grad")


class NotAnAdapter(Exception):
    """The model computes more than its base and one plain LoRA adapter. The message says what."""


def tuner_layers() -> tuple[type, ...]:
    """The kinds of layer that PEFT may have put into a model."""
    if "peft" not in sys.modules:
        return ()
    from peft.tuners.tuners_utils import BaseTunerLayer

    return (BaseTunerLayer,)


def has_adapters(model: torch.nn.Module) -> bool:
    return bool(kinds := tuner_layers()) and any(isinstance(layer, kinds) for layer in model.modules())


class Adapter:
    """The adapter of `model`, for as long as `is_current`. It keeps one copy, in `dtype`.

    Both methods run before every sync, so their loops stay in C, and a card gets a few launches for all the layers.
    """

    def __init__(self, model: torch.nn.Module, name_of: NameOf, timeout: float = 60) -> None:
        self.model = model
        self.base = Base(bool(getattr(language_model(model), "is_quantized", False)), timeout)
        self.together: list[list[str]] = []
        """The base's tensors, in the sets in which the servers take them. Known once it has been compared."""
        self.inexact = False
        """Whether it, or a server's, is quantised."""
        self._name_of = name_of
        self._layers: list[Any] = []
        self._adapted: list[tuple[Any, str]] = []
        self._a: dict[str, torch.Tensor] = {}
        self._b: dict[str, torch.Tensor] = {}
        self._links: tuple[list[dict[str, Any]], list[str], list[object]] = ([], [], [])
        """Tables of modules and parameters, a key of each, and what it held."""
        self._frozen: list[torch.Tensor] = []
        self._fsdp: list[Any] = [module for module in model.modules() if hasattr(type(module), "reshard")]
        self._reshard()
        self._check_configs()
        for path, module in model.named_modules():
            self._visit(path, module)
        if not self._adapted:
            raise NotAnAdapter("no layer has an active adapter")
        self._choices = deepcopy(list(map(_read_choice, self._layers)))
        self.sharded = any(map(is_sharded, (*self._a.values(), *self._b.values())))
        self.shapes = {name: tuple(each.shape) for name, each in (self._a | self._b).items()}
        self._copy: AdapterCopy | None = None

    def is_current(self) -> bool:
        """Whether the model still has these layers and weights, with the same adapter active and the base frozen."""
        self._reshard()
        tables, keys, held = self._links
        return (
            all(map(is_, map(dict.get, tables, keys), held))
            and list(map(_read_choice, self._layers)) == self._choices
            and not any(map(_is_trained, self._frozen))
        )

    @torch.no_grad()
    def tensors(self, dtype: torch.dtype) -> AdapterTensors:
        """The adapter as it is now. B is scaled before it is rounded to `dtype`."""
        # A merged adapter is part of the base, and is sent as that.
        scales = [
            0.0 if layer.disable_adapters or layer.merged_adapters else float(layer.scaling[name])
            for layer, name in self._adapted
        ]
        if self.sharded:  # the sender gathers and casts them, one at a time
            return AdapterTensors(self._a | dict(zip(self._b, map(torch.mul, self._b.values(), scales), strict=True)))
        if self._copy is None or not self._copy.suits(scales, dtype):
            self._copy = None  # frees the old one first
            self._copy = AdapterCopy(self._a, self._b, scales, dtype)
        return self._copy.refreshed()

    @property
    def copy(self) -> AdapterTensors | None:
        """What `tensors` last gave, where that is a copy."""
        return self._copy.tensors if self._copy else None

    def _reshard(self) -> None:
        """A forward pass can leave FSDP2's gathered copies in the parameters' place."""
        for module in self._fsdp:
            module.reshard()

    def _check_configs(self) -> None:
        for configs in filter(None, (vars(module).get("peft_config") for module in self.model.modules())):
            for config in configs.values():
                if str(start := getattr(config, "init_lora_weights", True)).lower().startswith(_REWRITES_BASE):
                    raise NotAnAdapter(f"init_lora_weights={start!r} has changed the base")

    def _visit(self, path: str, module: Any) -> None:
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils.other import ModulesToSaveWrapper

        if any(part.startswith("lora_") for part in path.split(".")):
            return
        plain = _base_name(path)
        if isinstance(module, BaseTunerLayer | ModulesToSaveWrapper):
            if (sent := self._name_of(f"{plain}.weight")) is None:
                return
            if isinstance(module, ModulesToSaveWrapper):
                raise NotAnAdapter(f"{plain!r} is in modules_to_save")
            self._add(plain, sent.removesuffix(".weight"), module)
        elif any(each is not None for each in (*module._parameters.values(), *module._buffers.values())):
            self._add_to_base(plain, module)
        if path:
            parent, _, child = path.rpartition(".")
            self._link(self.model.get_submodule(parent)._modules, child)

    def _add_to_base(self, plain: str, module: Any) -> None:
        owner, layer = self._name_of(f"{plain}.weight"), Quantised.of(module)
        if layer and owner:
            self.base.layers[owner] = layer
        for table in module._parameters, module._buffers:
            for key, tensor in table.items():
                name = f"{plain}.{key}".lstrip(".")
                if tensor is None or key in module._non_persistent_buffers_set or not (sent := self._name_of(name)):
                    continue
                if tensor.requires_grad:
                    raise NotAnAdapter(f"{name!r} is trained, and is part of the base")
                self._frozen.append(self._link(table, key))
                self.base.add(sent, tensor, owner if layer and key != "bias" else None)

    def _add(self, plain: str, sent: str, layer: Any) -> None:
        from peft.tuners.lora import LoraLayer

        if not isinstance(layer, LoraLayer) or hasattr(layer, "parameter_name"):
            raise NotAnAdapter(f"{plain!r} is a {type(layer).__module__}.{type(layer).__name__}")
        self._layers.append(layer)
        active = [name for name in layer.active_adapters if name in layer.r]
        if layer.merged_adapters not in ([], active):
            raise NotAnAdapter(f"{plain!r} has {layer.merged_adapters} merged into its base, and {active} active")
        if len(active) > 1:
            raise NotAnAdapter(f"{plain!r} has several active adapters, {active}")
        for name in active:
            if (variant := getattr(layer, "lora_variant", {}).get(name)) and type(
                variant
            ).__name__ not in _PLAIN_FORWARD:
                raise NotAnAdapter(f"{plain!r} is a {type(variant).__name__}")
            if layer.use_dora.get(name) or layer.lora_bias.get(name):
                raise NotAnAdapter(f"{plain!r} has use_dora or lora_bias")
            a, b = self._weights(layer, name)
            if any(each.ndim != 2 or each.is_meta for each in (a, b)) or not len(a) == b.shape[1] == layer.r[name]:
                raise NotAnAdapter(f"the adapter of {plain!r} is not two whole matrices")
            self._a[sent + A], self._b[sent + B] = a, b
            self._adapted.append((layer, name))

    def _weights(self, layer: Any, name: str) -> Iterator[Any]:
        for half in "AB":
            if name in layer.lora_A:
                linear = self._link(getattr(layer, f"lora_{half}")._modules, name)
                yield self._link(linear._parameters, "weight")
            else:
                yield self._link(getattr(layer, f"lora_embedding_{half}")._parameters, name)

    def _link(self, table: dict[str, Any], key: str) -> Any:
        if key not in table:
            raise NotAnAdapter("its weights are not plain parameters, as under FSDP1")
        for column, value in zip(self._links, (table, key, table[key]), strict=True):
            column.append(value)  # type: ignore[attr-defined]
        return table[key]


def _base_name(path: str) -> str:
    """A module's name without what PEFT has added to it."""
    return f".{path}.".replace(".base_model.model.", ".", 1).replace(".base_layer.", ".").strip(".")
