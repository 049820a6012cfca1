"""vLLM's own ways of loading weights into a running model."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank

from crosscard.errors import UsageError
from crosscard.serving.trace import attributes_kept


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

    @contextmanager
    def _reloading(self) -> Iterator[None]:
        # On the CPU, vLLM 0.31 packs expert weights only when it first builds their kernel. Its own reload leaves
        # them unpacked under a kernel that reads them as packed, so have it build the kernel again.
        modules = self._model.modules() if self._device.type == "cpu" else ()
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

    @contextmanager
    def as_created(self) -> Iterator[None]:
        from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
        from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS, to_meta_tensor
        from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs

        with set_current_vllm_config(self._config), attributes_kept(self._model):
            stand_ins: dict[int, torch.nn.Parameter] = {}  # by live parameter, so that tied ones stay tied
            for module in self._model.modules():
                created = get_layerwise_info(module).restore_metadata[0]
                live = dict(module._parameters)
                if created:  # what processing added, such as a quantisation scale, is not the loader's to fill
                    for name in live.keys() - created.keys() - SKIP_TENSORS:
                        del module._parameters[name]
                unrecorded = {name: each for name, each in module._parameters.items() if each is not None}
                for name, recorded in (unrecorded | created).items():
                    stand_in = restore_layer_refs(to_meta_tensor(recorded), module)
                    # Online quantisation and unfinished reloads leave a wrapper that does nothing outside a reload.
                    while getattr(getattr(stand_in, "weight_loader", None), "__name__", "") == "online_process_loader":
                        stand_in.weight_loader = stand_in.weight_loader.__wrapped__
                    if live.get(name) is not None:
                        stand_in = stand_ins.setdefault(id(live[name]), stand_in)
                    vars(module).pop(name, None)
                    module._parameters[name] = stand_in
            yield

    def reload(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        from vllm.model_executor.model_loader import reload

        with self._reloading():
            with self._device:
                getattr(reload, "start_reload", reload.initialize_layerwise_reload)(self._model)
            try:
                self._model.load_weights(tensors)  # type: ignore[operator]
            except BaseException:
                # Until it is finished the model holds meta tensors, and the next step would kill the engine.
                with suppress(Exception):
                    self._finish(reload)
                raise
            self._finish(reload)

    def _finish(self, reload: Any) -> None:
        with self._device:
            if hasattr(reload, "finish_reload"):
                reload.finish_reload(self._model, self._config.model_config, self._device)
            else:
                reload.finalize_layerwise_reload(self._model, self._config.model_config)


class InPlaceLoader(_Loader):
    """For a vLLM with no layerwise reload, such as 0.14: loads into the live weights and processes them again."""

    def as_created(self) -> AbstractContextManager[None]:
        if quantization := self._config.model_config.quantization:
            raise UsageError(
                f"This vLLM cannot reload a model quantised with {quantization}. "
                "Serve it unquantised, or use vLLM 0.21 or later."
            )
        return _ipex_experts_as_created(self._model)

    def reload(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        from vllm.model_executor.model_loader.utils import process_weights_after_loading

        before = {name: parameter.data for name, parameter in self._model.named_parameters()}
        with self._reloading():
            with _ipex_experts_as_created(self._model):
                self._model.load_weights(tensors)  # type: ignore[operator]
                process_weights_after_loading(self._model, self._config.model_config, self._device)
            for name, parameter in self._model.named_parameters():
                old = before.get(name)
                if old is not None and old.data_ptr() != parameter.data_ptr() and old.shape == parameter.shape:
                    parameter.data = old.copy_(parameter.data)  # captured graphs hold the old address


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
