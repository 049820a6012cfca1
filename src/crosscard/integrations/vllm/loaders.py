"""vLLM's own ways of loading weights into a running model."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.distributed import get_ep_group, get_tensor_model_parallel_rank, get_tp_group

from crosscard.errors import UsageError
from crosscard.model.holdings import storage_of
from crosscard.model.refusals import USE_AN_ADAPTER
from crosscard.model.trace import attributes_kept

Tensors = Iterator[tuple[str, torch.Tensor]]

_LOCKSTEP_WAIT = timedelta(seconds=60)


class _Loader:
    """What both loaders know of the worker's place in the server, and the setting in which they reload."""

    def __init__(self, model: torch.nn.Module, config: Any, device: torch.device) -> None:
        self._model, self._config, self._device = model, config, device
        parallel = config.parallel_config
        self.obstacle = "expert load balancing moves the experts" if parallel.enable_eplb else None
        self.holds_last_shard: bool = (
            get_tensor_model_parallel_rank() == parallel.tensor_parallel_size - 1
            and parallel.data_parallel_rank == parallel.data_parallel_size - 1  # experts are sharded over these too
            and getattr(parallel, "prefill_context_parallel_size", 1) == 1
            and not parallel.enable_expert_parallel
        )
        self._wrappers = [
            (parent, name, child)
            for parent in model.modules()
            for name, child in parent._modules.items()
            if child is not None and "base_layer" in child._modules
        ]
        self._experts: list[Any] = [
            module
            for _, _, wrapper in self._wrappers
            for module in wrapper.modules()
            if "w13_weight" in module._parameters
        ]

    def reload(self, tensors: Tensors) -> None:
        with self._unwrapped():
            self._reload(tensors, None)

    def reload_layers(self, layers: Sequence[torch.nn.Module], tensors: Tensors) -> None:
        with self._unwrapped():
            self._reload(tensors, layers)

    def least(self, value: int) -> int:
        """The workers that shard a layer reduce its scale between them as they quantise it."""
        model = self._config.model_config
        if not model.quantization:
            return value
        group, values = get_ep_group() if model.is_moe else get_tp_group(), torch.tensor([value], device="cpu")
        if group.world_size > 1:
            least = torch.distributed.ReduceOp.MIN
            torch.distributed.all_reduce(values, least, group.cpu_group, async_op=True).wait(_LOCKSTEP_WAIT)
        return int(values)

    def _reload(self, tensors: Tensors, layers: Sequence[torch.nn.Module] | None) -> None:
        raise NotImplementedError

    @contextmanager
    def _unwrapped(self) -> Iterator[None]:
        """Take the LoRA wrappers out of the model, as vLLM loads it before it adds them. The adapters go with them."""
        with ExitStack() as undo:

            def swap(table: dict[str, Any], key: str, value: object) -> None:
                undo.callback(table.__setitem__, key, table[key])
                table[key] = value

            for parent, name, wrapper in self._wrappers:
                swap(parent._modules, name, wrapper.base_layer)
            for experts in self._experts:
                if "lora_base_layer_prefix" in vars(experts):
                    swap(vars(experts), "lora_base_layer_prefix", "")
                # The method that LoRA puts in its place processes no weights.
                if (method := getattr(experts.quant_method, "old_quant_method", None)) is not None:
                    undo.callback(setattr, experts, "quant_method", experts.quant_method)
                    del experts.quant_method  # LoRA's is a child module, and a quantised one's is no Module
                    experts.quant_method = method
            yield

    @contextmanager
    def _only(self, layers: Sequence[torch.nn.Module] | None) -> Iterator[None]:
        """Within this, whatever walks the model's modules finds only `layers`, if there are any."""
        if layers is not None:
            vars(self._model)["named_modules"] = lambda *_, **__: (("", layer) for layer in layers)
        try:
            yield
        finally:
            vars(self._model).pop("named_modules", None)

    @contextmanager
    def _reloading(self, layers: Sequence[torch.nn.Module] | None) -> Iterator[None]:
        # On the CPU, vLLM 0.31 packs expert weights only when it first builds their kernel. Its own reload leaves
        # them unpacked under a kernel that reads them as packed, so have it build the kernel again.
        modules = (layers or self._model.modules()) if self._device.type == "cpu" else ()
        methods = [getattr(module, "quant_method", None) for module in modules]
        kernels: list[tuple[Any, Any]] = [
            (method, method.moe_kernel) for method in methods if method and getattr(method, "moe_kernel", None)
        ]
        for method, _ in kernels:
            method.moe_kernel = None
        try:
            with set_current_vllm_config(self._config), torch.no_grad():
                yield
        finally:
            for method, kernel in kernels:
                method.moe_kernel = method.moe_kernel or kernel


class LayerwiseLoader(_Loader):
    """Rebuilds each layer as it was created, loads and processes it, and copies the result into the live weights."""

    @cached_property
    def refusal(self) -> str | None:
        """Why no whole weights can be loaded, where a trace would not show it. They can still be compared."""
        from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

        with self._unwrapped():
            layers = {path: module for path, module in self._model.named_modules() if _is_sym_int4(module)}
        created = {path: get_layerwise_info(module).restore_metadata[0] for path, module in layers.items()}
        # Its kernel recodes the experts in its first forward pass, and would read reloaded ones as recoded.
        if experts := [path for path in layers if "w13_weight" in created[path]]:
            return (
                f"Under sym_int4, the server cannot reload experts such as {experts[0]!r}, so it takes no whole or "
                f"merged weights. {USE_AN_ADAPTER} Or serve with --quantization fp8, or unquantised."
            )
        if spent := [path for path in layers if any(map(_loads_once, created[path].values()))]:
            return (
                f"Under sym_int4, layers such as {spent[0]!r} can be loaded only once, so the server takes no whole "
                f"or merged weights. {USE_AN_ADAPTER} Or start it with VLLM_OFFLOAD_WEIGHTS_BEFORE_QUANT=1."
            )
        return None

    @property
    def kernel(self) -> str:
        name = getattr(torch.get_device_module(self._device), "get_device_name", str)
        return f"vLLM {vllm.__version__} on {name(self._device)}"

    def quantise(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """As online fp8 does. Releases whose shards share a scale compute it, and in older ones the kernel does."""
        from vllm.model_executor.layers.quantization.online import fp8

        scale = fp8._fp8_scale(fp8.weight_amax(values).reshape(1)) if hasattr(fp8, "_fp8_scale") else None
        codes, scale = fp8.ops.scaled_fp8_quant(values, scale=scale)
        return codes, scale

    @contextmanager
    def as_created(self) -> Iterator[None]:
        from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
        from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS, to_meta_tensor
        from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs

        with set_current_vllm_config(self._config), self._unwrapped(), attributes_kept(self._model):
            stand_ins: dict[int, torch.nn.Parameter] = {}  # by live parameter, so that tied ones stay tied
            for module in self._model.modules():
                created, buffers = get_layerwise_info(module).restore_metadata
                live = dict(module._parameters)
                # What processing added, such as a scale or MLA's absorbed weights, is not the loader's to fill.
                if created or buffers:
                    for name in live.keys() - created.keys() - SKIP_TENSORS:
                        del module._parameters[name]
                unrecorded = {name: each for name, each in module._parameters.items() if each is not None}
                for name, recorded in (unrecorded | created).items():
                    stand_in = restore_layer_refs(to_meta_tensor(recorded), module)
                    # Online quantisation and unfinished reloads leave a wrapper that does nothing outside a reload.
                    while getattr(getattr(stand_in, "weight_loader", None), "__name__", "") == "online_process_loader":
                        stand_in.weight_loader = stand_in.weight_loader.__wrapped__
                    # Intel's streaming loaders are spent. The layer's own shows as well where a tensor would go.
                    if _loads_once(stand_in) or (_is_sym_int4(module) and name in ("w13_weight", "w2_weight")):
                        stand_in.weight_loader = getattr(module, "weight_loader_v2", module.weight_loader)
                    if live.get(name) is not None:
                        stand_in = stand_ins.setdefault(id(live[name]), stand_in)
                    vars(module).pop(name, None)
                    module._parameters[name] = stand_in
            yield

    def _reload(self, tensors: Tensors, layers: Sequence[torch.nn.Module] | None) -> None:
        from vllm.model_executor.model_loader import reload

        with self._reloading(layers), self._buffers_set_aside(layers):
            with self._device, self._only(layers):
                getattr(reload, "start_reload", reload.initialize_layerwise_reload)(self._model)
            try:
                self._model.load_weights(tensors)  # type: ignore[operator]
            except BaseException:
                # Until it is finished the model holds meta tensors, and the next step would kill the engine.
                with suppress(Exception):
                    self._finish(reload, layers)
                raise
            self._finish(reload, layers)

    @cached_property
    def _unloaded(self) -> list[tuple[torch.nn.Module, str]]:
        """The buffers that no load writes: views of a parameter, as Mamba's `conv_weights`, and CLIP's positions."""
        weights = {storage_of(each) for each in self._model.parameters() if each.numel()}
        return [
            (module, name)
            for module in self._model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if storage_of(buffer) in weights or _is_constant(module, name)
        ]

    @contextmanager
    def _buffers_set_aside(self, layers: Sequence[torch.nn.Module] | None) -> Iterator[None]:
        """vLLM 0.21 fills a reloaded layer's buffers from uninitialised memory, and through a view, the parameter."""
        with ExitStack() as undo:
            for module, name in self._unloaded:
                if (layers is None or module in layers) and (buffer := module._buffers.get(name)) is not None:
                    undo.callback(module._buffers.__setitem__, name, buffer)
                    module._buffers[name] = buffer.clone()
            yield

    def _finish(self, reload: Any, layers: Sequence[torch.nn.Module] | None) -> None:
        with self._device, self._only(layers):
            if hasattr(reload, "finish_reload"):
                reload.finish_reload(self._model, self._config.model_config, self._device)
            else:
                reload.finalize_layerwise_reload(self._model, self._config.model_config)


class InPlaceLoader(_Loader):
    """For a vLLM with no layerwise reload, such as 0.14: loads into the live weights and processes them again."""

    @contextmanager
    def as_created(self) -> Iterator[None]:
        if quantization := self._config.model_config.quantization:
            raise UsageError(
                f"This vLLM cannot reload a model quantised with {quantization}. "
                f"{USE_AN_ADAPTER} Or serve it unquantised, or use vLLM 0.21 or later."
            )
        with self._unwrapped(), _ipex_experts_as_created(self._model):
            yield

    def _reload(self, tensors: Tensors, layers: Sequence[torch.nn.Module] | None) -> None:
        from vllm.model_executor.model_loader.utils import process_weights_after_loading

        before = {name: parameter.data for name, parameter in self._model.named_parameters()}
        with self._reloading(layers):
            with _ipex_experts_as_created(self._model):
                self._model.load_weights(tensors)  # type: ignore[operator]
                with self._only(layers):
                    process_weights_after_loading(self._model, self._config.model_config, self._device)
            for name, parameter in self._model.named_parameters():
                old = before.get(name)
                if old is not None and old.data_ptr() != parameter.data_ptr() and old.shape == parameter.shape:
                    parameter.data = old.copy_(parameter.data)  # captured graphs hold the old address


def _is_constant(layer: Any, name: str) -> bool:
    """Whether this buffer holds indices that are in no checkpoint, and that no quantisation makes."""
    unsaved = name in layer._non_persistent_buffers_set
    return unsaved and not layer._buffers[name].is_floating_point() and not hasattr(layer, "quant_method")


def _is_sym_int4(layer: torch.nn.Module) -> bool:
    """Whether Intel's vLLM quantised this layer to 4 bits as it loaded it."""
    scheme = getattr(getattr(layer, "quant_method", None), "quant_config", None)
    return scheme is not None and hasattr(scheme, "get_name") and scheme.get_name() == "sym_int4"


def _loads_once(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_streaming_patched")


@contextmanager
def _ipex_experts_as_created(model: torch.nn.Module) -> Iterator[None]:
    """Show the loader the experts that IPEX has transposed, through views of the memory that its kernel reads.

    The kernel is put back on exit, since a new one would transpose them a second time.
    """
    layers: list[Any] = [layer for layer in model.modules() if hasattr(layer, "ipex_fusion")]
    # IPEX transposes on the first forward pass. Either weight can be square, but not both.
    layers = [layer for layer in layers if {layer.w13_weight.shape[2], layer.w2_weight.shape[1]} != {layer.hidden_size}]
    kernels = [layer.ipex_fusion for layer in layers]
    held = [(weight, weight.data) for layer in layers for weight in (layer.w13_weight, layer.w2_weight)]
    for weight, data in held:
        weight.data = data.transpose(1, 2)
    try:
        yield
    finally:
        for weight, data in held:
            weight.data = data
        for layer, kernel in zip(layers, kernels, strict=True):
            layer.ipex_fusion = kernel


def loader_for(model: torch.nn.Module, config: Any, device: torch.device) -> LayerwiseLoader | InPlaceLoader:
    kind = LayerwiseLoader if find_spec("vllm.model_executor.model_loader.reload") else InPlaceLoader
    return kind(model, config, device)
