"""Reads what an environment has installed, without importing any of it."""

import contextlib
import os
import platform
import runpy
import sys
from importlib import metadata
from importlib.util import find_spec
from typing import Any

_PACKAGES = (
    "torch",
    "vllm",
    "vllm-xpu-kernels",
    "trl",
    "transformers",
    "triton",
    "triton-xpu",
    "pytorch-triton-xpu",
    "intel-extension-for-pytorch",
    "intel-sycl-rt",
    "intel-cmplr-lib-ur",
    "oneccl",
    "umf",
    "nvidia-nccl-cu12",
    "nvidia-nccl-cu13",
    "crosscard",
)


def describe() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {"versions": versions, "torch_device": _torch_device(), "library_folder": os.path.join(sys.prefix, "lib")}


def _torch_device() -> str | None:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    try:
        built = runpy.run_path(os.path.join(os.path.dirname(spec.origin), "version.py"))
    except OSError:
        return "cpu"
    return next((device for device in ("xpu", "cuda") if built.get(device)), "cpu")
