"""Packs vLLM, TRL and PEFT into one small archive, for running the GPU tests on an H100 or H200 host with no network.

    python .ci/gpu_bundle.py VENV OUT.tar.xz [--4bit]

VENV is the environment that `.ci/run vllm-env` makes. `--4bit` adds bitsandbytes, for QLoRA, which takes 4 MB more.

The host needs Python 3.12, a CUDA 13 build of torch 2.11 or later, Triton, transformers, accelerate and pytest.
There, in a checkout:

    mkdir /tmp/site && tar -xf OUT.tar.xz -C /tmp/site && . /tmp/site/activate
    pytest -m gpu

FlashAttention is left out, so servers need `--attention-backend TRITON_ATTN`. So are vLLM's 4-bit kernels and some
parsers. The only model files are SmolLM2's tokenizer.
"""

import re
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGES = """
agent-detector annotated-types anthropic apache-tvm-ffi astor blake3 cachetools cbor2 cffi compressed-tensors
cryptography daachorse datasets depyf dill dnspython docstring_parser email-validator fastapi httpcore2 httptools httpx2
ijson jiter jmespath jsonschema jsonschema-specifications lark llguidance loguru mistral_common
model-hosting-container-standards
msgspec multiprocess openai oss-harmony partial-json-parser peft prometheus-fastapi-instrumentator pybase64 pydantic
pycountry pydantic-extra-types pydantic-settings pydantic_core python-dotenv python-json-logger python-multipart pyzmq
referencing rpds-py setproctitle sniffio starlette supervisor trl truststore typing-inspection
typing_extensions uvicorn watchfiles xgrammar zstandard
"""
PLATFORMS = [f"--platform=manylinux{name}_x86_64" for name in ["2014", *(f"_2_{minor}" for minor in range(17, 40))]]
UNUSED = ["bin", "zstandard/_cffi.*.so", "compressed_tensors/**/*.safetensors"]
UNUSED += ["mistral_common/data/t*", "mistral_common/data/mistral*", "pycountry/locales"]
# vLLM imports these at start, and calls them only for structured outputs and gpt-oss.
NEVER_CALLED = ["llguidance/_lib", "openai_harmony/openai_harmony"]
ABSENT = """\
def __getattr__(name):
    def refuse(*_, **__):
        raise ImportError(f"{__name__} was left out of this bundle")

    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (Exception,), {"__new__": refuse})
"""
UNUSED_IN_VLLM = ["*.so", "__pycache__", "vllm-rs", "deep_gemm", "fmha_sm100", "tml_fa4", "cute", "*.js"]
LIBRARIES = ["_C_stable_libtorch", "_moe_C_stable_libtorch", "cumem_allocator", "spinloop"]
COMMANDS = {"vllm": "vllm.entrypoints.cli.main", "crosscard": "crosscard.cli"}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ACTIVATE = """\
site=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
export PYTHONPATH=$PWD/src:$site PATH=$site/bin:$PATH HF_HUB_CACHE=$site/hub HF_HUB_OFFLINE=1
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_USE_FLASHINFER_SAMPLER=0
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
"""

FATBIN = rb"\x50\xed\x55\xba\x01\x00\x10\x00"
CUBIN, HOPPER = 2, 90
LARGEST_CUBIN = 150_000  # the larger ones serve 4-bit weights and particular models


def hopper_only(library: bytes) -> bytearray:
    """The library with all other device code zeroed, so that it compresses. CUDA loads only what is launched."""
    slim = bytearray(library)
    for fatbin in re.finditer(FATBIN, library):
        at = fatbin.start() + 16
        end = at + struct.unpack_from("<Q", library, at - 8)[0]
        while at < end:
            kind, _, header, size = struct.unpack_from("<HHIQ", library, at)
            (architecture,) = struct.unpack_from("<I", library, at + 28)
            if (kind, architecture) != (CUBIN, HOPPER) or size > LARGEST_CUBIN:
                slim[at + header : at + header + size] = bytes(size)
            at += header + size
    return slim


def add_packages(python: Path, site: Path, more: list[str]) -> None:
    frozen = subprocess.check_output([python, "-m", "pip", "freeze"], text=True).split()
    pins = [line for line in frozen if line.partition("==")[0] in PACKAGES.split()]
    install = ["install", "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:", "--python-version=3.12"]
    subprocess.run([python, "-m", "pip", *install, *PLATFORMS, "--target", site, *pins, *more], check=True)
    for path in [path for pattern in UNUSED for path in site.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for library in site.glob("bitsandbytes/*.so"):
        if not library.stem.endswith(("cuda130", "cpu")):
            library.unlink()
    for module in NEVER_CALLED:
        (site / f"{module}.abi3.so").unlink()
        (site / f"{module}.py").write_text(ABSENT)
    subprocess.run(["strip", *site.glob("zstandard/*.so"), *site.glob("httptools/*/*.so")], check=True)


def add_vllm(installed: Path, site: Path) -> None:
    shutil.copytree(installed / "vllm", site / "vllm", ignore=shutil.ignore_patterns(*UNUSED_IN_VLLM))
    for name in LIBRARIES:
        path = f"vllm/{name}.abi3.so"
        (site / path).write_bytes(hopper_only((installed / path).read_bytes()))
    (site / "vllm/vllm_flash_attn/_vllm_fa2_C.py").touch()  # vLLM imports it whatever the attention backend
    (site / "bin").mkdir()
    for name, module in COMMANDS.items():
        (metadata,) = installed.glob(f"{name}-*.dist-info")  # crosscard's holds the plugin's entry point
        shutil.copytree(metadata, site / metadata.name, ignore=shutil.ignore_patterns("RECORD", "direct_url.json"))
        script = site / "bin" / name
        script.write_text(f"#!/usr/bin/env python3\nfrom {module} import main\nif __name__ == '__main__':\n main()\n")
        script.chmod(0o755)


def main(venv: Path, archive: Path, site: Path, more: list[str]) -> None:
    (installed,) = venv.glob("lib/python*/site-packages")
    add_packages(venv / "bin/python", site, more)
    add_vllm(installed, site)
    download = [venv / "bin/hf", "download", TOKENIZER, "config.json", "tokenizer.json", "tokenizer_config.json"]
    subprocess.run([*download, "--quiet", "--cache-dir", site / "hub"], check=True)
    (site / "activate").write_text(ACTIVATE)
    subprocess.run(
        ["tar", "--sort=name", "-I", "xz --lzma2=preset=4,dict=32MiB", "-cf", archive, "-C", site, "."], check=True
    )


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[3:] not in ([], ["--4bit"]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(sys.argv[2]).absolute(), Path(folder), ["bitsandbytes"] * len(sys.argv[3:]))
