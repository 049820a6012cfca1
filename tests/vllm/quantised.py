"""Checkpoints that are quantised already, made from a plain one by rounding to the nearest value.

vLLM's CPU build loads the 4-bit ones, but may lack their kernel. Start a server with `FLAGS`, or call `stand_in`.
"""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

FLAGS = ("--worker-extension-cls", "tests.vllm.quantised.Kernel")
GROUP = 32
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}
SCHEMES = {
    "gptq": {"bits": 4, "group_size": GROUP, "sym": True, "desc_act": False},
    "awq": {"bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"},
    "compressed-tensors": {
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
    },
    "fp8": {"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}


def save(plain, folder, scheme="gptq"):
    """Quantise each `*_proj` layer of the checkpoint at `plain`. For fp8, their sizes must be multiples of 128."""
    shutil.copytree(plain, folder, dirs_exist_ok=True)
    config, tensors = Path(folder, "config.json"), {}
    settings = {"quantization_config": {"quant_method": scheme, **SCHEMES[scheme]}}
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    for name, tensor in load_file(Path(plain, "model.safetensors")).items():
        if name.endswith("_proj.weight"):
            parts = _quantised(tensor.float(), scheme)
            tensors |= {name.removesuffix("weight") + part: each.contiguous() for part, each in parts.items()}
        else:
            tensors[name] = tensor
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    return str(folder)


def rounded(weight):
    """What a weight stands for once it is saved in any of the 4-bit schemes."""
    steps, scales = _steps(weight.float())
    return ((steps - 8) * scales.float().repeat_interleave(GROUP, 1)).to(weight.dtype)


def stand_in(patch=setattr):
    from vllm import _custom_ops

    patch(_custom_ops, "cpu_gemm_wna16", _multiply)


def __getattr__(name):
    """A worker looks up its extension before it loads the model."""
    if name != "Kernel":
        raise AttributeError(name)
    stand_in()
    return type(name, (), {})


def _multiply(input, q_weight, scales, zeros, bias, **_):
    words = q_weight.view(len(q_weight), -1, 2).transpose(0, 1).flatten(1)  # from blocks of 16 outputs
    steps = _unpacked(words).unflatten(0, (len(scales), -1)) - (8 if zeros is None else _unpacked(zeros)[:, None])
    weight = (steps * scales[:, None].float()).flatten(0, 1)
    return (input.float() @ weight + (0 if bias is None else bias)).to(input.dtype)


def _unpacked(words):
    return (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)


def _steps(weight):
    groups = weight.unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(2) / 7).clamp(min=1e-4).half()
    return ((groups / scales[..., None]).round().clamp(-8, 7) + 8).flatten(1).int(), scales


def _packed(steps, order=range(8)):
    """Eight values of each row to a word."""
    eights = steps.unflatten(1, (-1, 8))[..., list(order)].long()
    return (eights << torch.arange(0, 32, 4)).sum(2).to(torch.int32)


def _quantised(weight, scheme):
    if scheme == "fp8":
        blocks = weight.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        scales = blocks.abs().amax((1, 3)) / 448
        values = (blocks / scales[:, None, :, None]).reshape(weight.shape).to(torch.float8_e4m3fn)
        return {"weight": values, "weight_scale_inv": scales}
    steps, scales = _steps(weight)
    zeros = torch.full(scales.t().shape, 8)
    if scheme == "awq":
        return {"qweight": _packed(steps.t(), (0, 2, 4, 6, 1, 3, 5, 7)), "qzeros": _packed(zeros), "scales": scales.t()}
    if scheme == "gptq":
        groups = torch.arange(weight.shape[1], dtype=torch.int32) // GROUP
        return {"qweight": _packed(steps).t(), "qzeros": _packed(zeros - 1), "scales": scales.t(), "g_idx": groups}
    return {"weight_packed": _packed(steps), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
