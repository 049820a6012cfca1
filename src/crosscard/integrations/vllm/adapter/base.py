"""A vLLM worker's part in comparing the base under an adapter with the trainer's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from crosscard.integrations.vllm.loaders import LayerwiseLoader, loader_for
from crosscard.model.fit import Fit, fit
from crosscard.model.layers import Layers
from crosscard.model.places import live_tensors, plain_name, same_layout
from crosscard.model.readback import read_back
from crosscard.model.target import ModelTarget
from crosscard.model.trace import Copy, attributes_kept
from crosscard.policy.base import PATCH, BaseAnswer, BaseQuery, Values, row_sums, width_of
from crosscard.policy.served import noise_of
from crosscard.sync.format.manifest import parse_manifest


def read(model: Any, config: Any, target: ModelTarget, query: BaseQuery, lost: bool) -> BaseAnswer:
    loader = loader_for(model, config, target.device)
    linear = {
        f"{plain_name(path)}.weight": each for path, each in model.named_modules() if isinstance(each, LinearBase)
    }
    coded = {name: each for name, each in linear.items() if not isinstance(each.quant_method, UnquantizedLinearMethod)}
    quantised, manifest = bool(config.model_config.quantization), parse_manifest(query.manifest)
    # No vector can be passed through one expert alone.
    unread = {spec.name for spec in manifest if quantised and ".experts." in spec.name}

    @contextmanager
    def as_unquantised() -> Iterator[None]:
        with (
            attributes_kept(model),
            loader.as_created() if isinstance(loader, LayerwiseLoader) else loader._unwrapped(),
        ):
            for layer in coded.values():
                _unquantise(layer)
            yield

    specs = [spec for spec in manifest if spec.name not in unread]
    context = as_unquantised if quantised else loader.as_created
    found = fit(model, specs, target.parts, context, loader.holds_last_shard, whole=False)
    in_parts = isinstance(loader, LayerwiseLoader) and loader.obstacle is None
    patches, sums = [], []
    if quantised or query.quantised:
        with set_current_vllm_config(config), torch.inference_mode():
            patches = list(_patches(found, linear, coded, set(query.quantised), target.device))
            sums = list(_row_sums(model, found, {each.name for each in patches}))
    widths = [width_of(layer, found.trace.layout[name].numel()) for name, layer in coded.items()]
    return BaseAnswer(
        readings=read_back(model, found),
        patches=patches,
        row_sums=sums,
        together=Layers(model, found).together() if in_parts and not quantised else [[each.name for each in specs]],
        spare=[*unread, *found.preserved, *(spec.name for spec in found.unused)],
        noise=noise_of(min(widths, default=8)) if quantised else 0.0,
        calibrated=getattr(config.model_config.hf_config, "quantization_config", None) is not None,
        lost=lost,
    )


def _unquantise(layer: Any) -> None:
    """Give `layer` the one weight that it stands for, with no data, in place of its codes and scales."""
    shape = sum(layer.output_partition_sizes), getattr(layer, "input_size_per_partition", layer.input_size)
    weight = torch.nn.Parameter(torch.empty(shape, dtype=layer.params_dtype, device="meta"), requires_grad=False)
    vars(weight).update(input_dim=1, output_dim=0, weight_loader=layer.weight_loader)
    bias = layer._parameters.get("bias")
    layer._parameters.clear()
    layer._parameters.update(weight=weight, bias=bias)
    vars(layer).pop("weight", None)


def _patches(
    found: Fit, linear: Mapping[str, Any], coded: Mapping[str, Any], theirs: set[str], device: torch.device
) -> Iterator[Values]:
    """The layer's own kernel reads them, so it does not matter how the weights are packed."""
    last: tuple[str, torch.Tensor] | None = None
    for copy in dict.fromkeys(found.trace.copies):
        if not _is_plain_rows(copy, found) or not (copy.parameter in coded or copy.name in theirs):
            continue
        if (layer := linear.get(copy.parameter)) is None:
            continue
        (height, width), top = copy.destination.shape, copy.destination.offset // copy.destination.strides[0]
        if last is None or last[0] != copy.parameter:
            units = torch.eye(min(PATCH[1], width), width, dtype=layer.params_dtype, device=device)
            last = copy.parameter, layer.quant_method.apply(layer, units, None).T
        step = max(1, height // PATCH[0])
        patch, (down, across) = last[1][top : top + height : step], copy.source.strides
        yield Values.of(copy.name, patch.shape, (down * step, across), copy.source.offset, patch)


def _is_plain_rows(copy: Copy, found: Fit) -> bool:
    """Whether it fills whole rows of a matrix."""
    created, (shape, strides, _) = found.trace.layout[copy.parameter], copy.destination
    return created.ndim == len(shape) == 2 and all(shape) and shape[1] == created.shape[1] and strides[1] == 1


def _row_sums(model: torch.nn.Module, found: Fit, patched: set[str]) -> Iterator[Values]:
    live, trace = live_tensors(model), found.trace
    for name, source, parameter, destination in dict.fromkeys(trace.copies):
        held = live.get(parameter)
        if (
            name not in patched
            and all(source.shape)
            and held is not None
            and same_layout(held, trace.layout[parameter])
        ):
            yield Values.of(name, *source, row_sums(destination.within(held)))
