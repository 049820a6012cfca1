"""The benchmark's server: its command, and the settings that the rows share with it."""

import re
import sys
from importlib.metadata import version

from crosscard.bench.rows import Row
from crosscard.link.address import free_port
from crosscard.placement.server import BENCH_EXTENSION

REQUESTS = 16
RANK = 16
LEARNING_RATE = 1e-5
_LARGE_CACHE = 16 << 30
_EXTENSION = "crosscard.bench.vllm.extension.BenchWorker"


def vllm_release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", version("vllm"))[:2]))


def serve() -> list[str]:
    """It serves the config.json in its working folder."""
    port = free_port("127.0.0.1")
    # The model's path is part of the key of vLLM's compile cache, so it must not name the temporary folder.
    return [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", "./", "--port", str(port)]


def memory_flags(requests: int) -> list[str]:
    """A cache of a fixed size leaves the rest of a shared card to the trainer."""
    return ["--max-num-seqs", str(requests), "--kv-cache-memory-bytes", "1G", "--gpu-memory-utilization", "0.1"]


def server_command(rows: list[Row], card_bytes: int | None) -> list[str]:
    # The baselines, and the check of the live weights, use the development routes.
    variables = ["VLLM_SERVER_DEV_MODE=1"]
    command = [*serve(), *memory_flags(REQUESTS)]
    extension = _EXTENSION if vllm_release() >= (0, 22) else BENCH_EXTENSION
    command += ["--load-format", "dummy", "--skip-tokenizer-init", "--worker-extension-cls", extension]
    command += {
        "ipc": ["--weight-transfer-config", '{"backend": "ipc"}'],
        "sparse-disk": ["--weight-transfer-config", '{"backend": "sparse_disk"}', "--load-format", "auto"],
        "fp16": ["--dtype", "float16"],
        "fp8": ["--quantization", "fp8_per_tensor" if vllm_release() >= (0, 31) else "fp8"],
        "large-cache": ["--kv-cache-memory-bytes", str(min(_LARGE_CACHE, (card_bytes or 0) // 4 or _LARGE_CACHE))],
    }.get(rows[0].launch, [])
    if rows[0].launch == "ipc":  # its handles travel pickled
        variables.append("VLLM_ALLOW_INSECURE_SERIALIZATION=1")
    if any(row.needs_slot for row in rows):
        variables.append("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
        command += ["--enable-lora", "--max-lora-rank", str(RANK)]
    return ["env", *variables, *command]
