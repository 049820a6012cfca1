"""Syncs through every variant of every kernel with one target's settings, and has Intel's compiler build each.

    python -m tests.intel.variants bmg|dg2|pvc FOLDER [--all]

It prints a line of JSON for each variant, and leaves its machine code in FOLDER, as KERNEL-THREADS-N.bin.
With no `--all`, it keeps to those that bf16 and fp16 weights reach.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch

from crosscard.sync.codec.triton import casts, kernels, products, recomputer, trial, writer
from crosscard.sync.device import Device
from tests.intel import cpu_runtime, stack
from tests.sync.codec.interpreted import Codec, whole
from tests.sync.pairs import assert_same, noise, nudge

# `write_and_measure` is for CUDA alone.
KERNELS = {name: getattr(kernels, name) for name in ("gather", "encode", "write_dense", "measure", "write_delta")}
KERNELS |= {"add_products": products.add_products, "look_up": casts.look_up}
CHIPS = {"bmg": "bmg-g21", "dg2": "acm-g10", "pvc": "pvc"}
SHAPE = (6, 10, 14, 16)


def layouts(dtype):
    """A server's tensor as one run, aligned and not, and strided in one, two and three dims."""

    def zeros(*shape):
        return torch.zeros(shape, dtype=dtype)

    return {
        "aligned": zeros(*SHAPE),
        "unaligned": zeros(1 + 6 * 10 * 14 * 16)[1:].view(SHAPE),
        "columns of a fused weight": zeros(6, 10, 14, 25)[..., :16],
        "transposed": zeros(16, 6, 10, 14).permute(1, 2, 3, 0),
        "transposed experts": zeros(6, 10, 16, 14).transpose(2, 3),
    }


def sync(dtype, fused):
    """A dense version and both kinds of delta, with the reference on the other side."""
    held = layouts(dtype)
    sent = {name: noise(SHAPE, dtype, seed=seed) for seed, name in enumerate(held)}
    codec = Codec(sent, whole(held), fused)
    for step in range(3):
        codec.sync(compare=step > 0, xor=step == 2)
        assert {frame.kind for frame, _ in codec.sink.frames} == {("dense", "delta", "xor")[step]}
        assert_same(sent, held)
        codec.assert_sums_agree()
        nudge(sent, 0.05, seed=step)


def build(kernel, target, binary):
    """Has the graphics compiler, which the driver also uses, write `binary`. Returns what it notes of the code."""
    spirv = binary.with_suffix(".spv")
    spirv.write_bytes(kernel.asm["spv"])
    options = ["-spirv_input", "-file", spirv, "-device", CHIPS[target], "-options", kernel.metadata.build_flags]
    command = [*stack.ocloc(), "compile", *options, "-o", binary]
    subprocess.run(command, cwd=binary.parent, stdout=sys.stderr, check=True, timeout=240)
    notes = binary.read_bytes()
    [registers] = re.findall(rb"grf_count: +(\d+)", notes)
    return {"registers": int(registers), "spill": sum(map(int, re.findall(rb"spill_size: +(\d+)", notes)))}


def main(target, folder, *flags):
    cpu_runtime.install(target)
    sync(torch.bfloat16, "encoder")
    for dtype in torch.bfloat16, torch.float16, *[torch.uint8] * ("--all" in flags):
        sync(dtype, "writer")
        with mock.patch.object(writer, "_NARROW", 0):  # as if each region spanned more than 2 GiB
            sync(dtype, "writer")
    for to in torch.bfloat16, torch.float16:
        assert trial.casts_agree(Device("cpu"), to) and trial.casts_agree(Device("cpu"), to, coded=True)
        for source in torch.float32, torch.bfloat16, *[torch.float16] * ("--all" in flags):
            assert trial.look_up_agrees(Device("cpu"), to, source)
    # At rank 1 the order of addition cannot differ from that of torch's library, which depends on the processor.
    kind = recomputer._Kind(torch.device("cpu"), torch.Size((48, 256)), 1, torch.bfloat16, torch.bfloat16, ("", ""))
    assert recomputer.kernel_agrees(kind)
    recomputer.kernel_agrees(kind._replace(rank=16))
    for name, function in KERNELS.items():
        assert function.device_caches[0][0], f"no sync here launches {name}"
        for number, kernel in enumerate(function.device_caches[0][0].values()):
            constants = {function.arg_names[at]: str(value) for (at,), value in kernel.src.constants.items()}
            warps = kernel.metadata.num_warps
            threads = warps * kernel.metadata.threads_per_warp
            binary = Path(folder, f"{name}-{threads}-{number}.bin").resolve()
            sizes = {"warps": warps, "threads": threads, "binary": binary.stem}
            print(json.dumps({"kernel": name, **constants, **sizes, **build(kernel, target, binary)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
