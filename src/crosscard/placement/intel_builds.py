"""What Intel's builds of vLLM need before they compute with what a trainer sends.

Images with different patches report the same version, so a need is known by the code that causes it. A build that
drops or rewrites that code gets nothing, and the sync's own proofs judge it.
"""

from typing import Literal

import msgspec


class Need(msgspec.Struct, frozen=True):
    """It holds where the regular expression `mark` is found in `file`, under the package `vllm`.

    `sent` and `quantizations` narrow it to servers that may be sent that, or that have one of those.
    """

    file: str
    mark: str
    why: str
    sent: Literal["adapter", "weights"] | None = None
    quantizations: tuple[str, ...] = ()
    eager: bool = False
    float16: bool = False
    switches: tuple[str, ...] = ()
    """Variables to set to 1."""


NEEDS = {
    # 0.21.0-b2 and b3.1. vLLM traces once, on a batch with no adapter, and keeps no guard on this flag.
    "compiled-lora": Need(
        "lora/punica_wrapper/punica_xpu.py",
        r"\bif self\.no_lora:",
        "this build of vLLM leaves the adapter out of a compiled model",
        sent="adapter",
        eager=True,
    ),
    # 0.21. The switches do nothing to an unquantised model, and a checkpoint can be quantised with no flag to show it.
    "fused-decode": Need(
        "model_executor/layers/esimd_utils.py",
        r"""["']DISABLE_ESIMD_INT4["']""",
        "this build of vLLM decodes quantised Qwen3.5, Qwen3-Next and Gemma 4 past the adapter",
        sent="adapter",
        switches=(
            "DISABLE_ESIMD_INT4",
            "DISABLE_ESIMD_ATTN_INPUT_NORM",
            "DISABLE_ESIMD_GDN_INPUT_NORM",
            "DISABLE_ESIMD_GDN_PROJ",
            "DISABLE_ESIMD_GDN_OUTPROJ",
            "DISABLE_ESIMD_MOE",  # whose kernel takes in the shared expert
            "DISABLE_ESIMD_DENSE_INT4",
            "DISABLE_ESIMD_QKV_PROJ_INT4",
        ),
    ),
    # 0.21. In 0.31 the kernel is looked up by name, behind a check of the dtype.
    "fp8-dtype": Need(
        "model_executor/kernels/linear/scaled_mm/xpu.py",
        r"\besimd_gemv_fp8_pert\(",
        "the fp8 kernel in this build of vLLM reads a lone token as float16, whatever its dtype",
        quantizations=("fp8", "fp8_per_tensor"),
        float16=True,
    ),
    "int4-dtype": Need(
        "model_executor/layers/quantization/sym_int4.py",
        r"return \[torch\.(half|float16)\]",
        "sym_int4 takes no other dtype",
        quantizations=("sym_int4",),
        float16=True,
    ),
    "int4-reload": Need(
        "model_executor/layers/quantization/sym_int4.py",
        r"\bVLLM_OFFLOAD_WEIGHTS_BEFORE_QUANT\b",
        "sym_int4 takes whole or merged weights only if it starts by loading the unquantised model into host memory",
        sent="weights",
        quantizations=("sym_int4",),
        switches=("VLLM_OFFLOAD_WEIGHTS_BEFORE_QUANT",),
    ),
}
