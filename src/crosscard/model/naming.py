"""Transformers renames and stacks tensors as it loads them, and a server's loader knows the checkpoints' names."""

import logging
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

Tensors = Iterable[tuple[str, torch.Tensor]]


class Conversions:
    """Undoes what this process's Transformers does to the checkpoint of a model with `config`, as its saving does.

    Nothing is looked up until it is needed. With no `config`, or before Transformers 5, nothing is changed.
    """

    def __init__(self, config: Any = None) -> None:
        self._config = config
        self._renamed: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._transforms)

    def name(self, name: str) -> str:
        """A checkpoint's name for this tensor, or for the first of its pieces. A part of a larger one keeps its own."""
        if name not in self._shapes:
            return name
        return next(self.tensors([(name, torch.empty(self._shapes[name], device="meta"))]), (name,))[0]

    def tensors(self, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        """As a checkpoint holds them. Pieces are views, through which a route can be traced."""
        waiting: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, tensor in tensors:
            if name in self._renamed or not self:
                yield self._renamed.get(name, name), tensor
            elif joined := self._joined(name):
                whole, count = joined
                waiting[whole][name] = tensor.clone()  # a stream may use its memory again
                if len(waiting[whole]) == count:
                    yield from self._revert(waiting.pop(whole)).items()
            else:
                yield from self._revert({name: tensor}).items()

    def ignores(self, name: str) -> bool:
        """Whether Transformers would load nothing from this tensor of a checkpoint, as from a head for drafting."""
        return name not in self._shapes and any(re.search(pattern, name) for pattern in self._ignored)

    def _joined(self, name: str) -> tuple[str, int] | None:
        """The checkpoint's tensor that this is one of several parts of, and their number."""
        for converter in self._converters:
            whole, pattern = converter.rename_source_key(name)
            if pattern is not None:
                return (whole, count) if (count := len(converter.source_patterns)) > 1 else None
        return None

    def _revert(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        with _Uncopied():
            saved: dict[str, torch.Tensor] = _loading().revert_weight_conversion(self._model, tensors)
        if len(saved) == 1:
            self._renamed |= {old: new for old in tensors for new in saved if saved[new] is tensors[old]}
        return saved

    @cached_property
    def _model(self) -> Any:
        """The trainer's model, with no data. Its mapping depends on the classes that it is made of."""
        if self._config is None:
            return None
        try:
            return _empty_model(self._config)
        except Exception as error:  # each model's class has checks and imports of its own
            logging.getLogger("crosscard").warning("Transformers cannot build this model to find its names: %r", error)
            return None

    @cached_property
    def _shapes(self) -> dict[str, torch.Size]:
        return {name: each.shape for name, each in self._model.state_dict().items()} if self._model else {}

    @cached_property
    def _ignored(self) -> set[str]:
        if self._model is None:
            return set()
        listed = (getattr(each, "_keys_to_ignore_on_load_unexpected", None) or () for each in self._model.modules())
        # Old checkpoints hold buffers that are now computed.
        computed = (name.split(".")[-2:] for name, _ in self._model.named_buffers() if name not in self._shapes)
        return set().union(*listed, (re.escape(".".join(ends)) + "$" for ends in computed))

    @cached_property
    def _transforms(self) -> list[Any]:
        if self._model is None or not hasattr(_loading(), "revert_weight_conversion"):
            return []
        from transformers.conversion_mapping import get_model_conversion_mapping

        # A prefix that Transformers drops may never have been there. `Naming.levels` has the server's word on it.
        found = get_model_conversion_mapping(self._model, add_legacy=False)
        self._model._weight_conversions = [
            each for each in found if not isinstance(each, getattr(_loading(), "PrefixChange", ()))
        ]
        return list(self._model._weight_conversions)

    @cached_property
    def _converters(self) -> list[Any]:
        """The transforms that do more than rename, reversed."""
        return [each.reverse_transform() for each in self._transforms[::-1] if hasattr(each, "operations")]


class Naming(NamedTuple):
    """One way from a trainer's tensors to what a loader takes. Call it for a name alone."""

    conversions: Conversions = Conversions()
    prefix: str = ""
    levels: tuple[tuple[str, str], ...] = ()
    """Modules that only wrap another, each with that one's name. Transformers 5 leaves such a level out."""

    def __call__(self, name: str) -> str:
        return self._placed(self.conversions.name(name))

    def tensors(self, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        return ((self._placed(name), tensor) for name, tensor in self.conversions.tensors(tensors))

    def _placed(self, name: str) -> str:
        for outer, inner in self.levels:
            name = re.sub(rf"(^|\.){outer}\.(?!{inner}\.)", rf"\g<0>{inner}.", name, count=1)
        return self.prefix + name


def _loading() -> Any:
    """The module in which Transformers 5 converts, which its models import."""
    return sys.modules.get("transformers.core_model_loading")


def _empty_model(config: Any) -> Any:
    import transformers
    from transformers.models.auto import modeling_auto

    tables = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    names = [*(table.get(config.model_type) for table in tables), *(config.architectures or ())]
    kind = next((getattr(transformers, name) for name in names if name and hasattr(transformers, name)), None)
    if kind is None:
        return None
    # A server may have a config class of its own.
    own = kind.config_class.from_dict(config.to_dict())
    with torch.device("meta"), _no_downloads():
        return kind._from_config(own, attn_implementation="eager")


@contextmanager
def _no_downloads() -> Iterator[None]:
    """Some models fetch kernels from the Hub as they are built."""
    from transformers.integrations import hub_kernels

    known = getattr(hub_kernels, "_HUB_KERNEL_MAPPING", {})
    kept = dict(known)
    known.clear()
    try:
        yield
    finally:
        known.update(kept)


class _Uncopied(TorchFunctionMode):
    """Transformers makes each piece contiguous for its files. A loader has no need of that copy."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.contiguous else func(*args, **kwargs or {})
