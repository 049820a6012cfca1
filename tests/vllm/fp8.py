"""Stand-ins for the two kernels of `--quantization fp8` that need a card. All else is vLLM's own method.

Start a server with `FLAGS`, or call `stand_in`.
"""

import importlib
from types import SimpleNamespace

import torch

from tests.vllm.probe import Probe

FLAGS = ("--quantization", "fp8", "--worker-extension-cls", "tests.vllm.fp8.Kernels")


def quantise(values, scale=None):
    scale = values.abs().max().float().view(1) / 448 if scale is None else scale
    return (values.float() * (1 / scale)).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def stand_in(patch=setattr, process=lambda layer: None):
    """`process` is what the matrix kernel does with a layer once that is quantised."""
    from vllm import _custom_ops

    kernel = SimpleNamespace(
        process_weights_after_loading=process, apply_weights=_multiply, input_quant_key=lambda: None
    )
    patch(_custom_ops, "scaled_fp8_quant", quantise)
    patch(torch.accelerator, "empty_cache", lambda: None)  # which 0.36 calls after it quantises
    for name in "fp8", "online.fp8":
        module = importlib.import_module(f"vllm.model_executor.layers.quantization.{name}")
        patch(module, "init_fp8_linear_kernel", lambda **_: kernel)


def __getattr__(name):
    """A worker looks up its extension before it loads the model."""
    if name != "Kernels":
        raise AttributeError(name)
    stand_in()
    return type(name, (Probe,), {})


def _multiply(layer, x, bias=None):
    return (x.float() @ (layer.weight.float() * layer.weight_scale) + (0 if bias is None else bias)).to(x.dtype)
