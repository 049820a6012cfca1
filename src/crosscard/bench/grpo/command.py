"""How the roles are started: the size of a batch, vLLM's flags, and on a CPU each role's cores."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from crosscard.bench.rows import Task
from crosscard.bench.vllm.command import RANK, memory_flags, serve
from crosscard.errors import UsageError

_CPUS = Path("/sys/devices/system/cpu")


class Batch(NamedTuple):
    """One step's samples."""

    prompts: int
    generations: int
    tokens: int
    """In a prompt and its completion together."""

    @property
    def samples(self) -> int:
        return self.prompts * self.generations


def batch_for(task: Task) -> Batch:
    return Batch(1, 4, 512) if task.device == "cpu" else Batch(4, 8, 512)


def engine_flags(task: Task) -> list[str]:
    """For the server, and for the vLLM within a colocated trainer. The first sync replaces its random weights."""
    flags = ["--load-format", "dummy", *memory_flags(batch_for(task).samples)]
    return [*flags, "--dtype", "float32"] if task.device == "cpu" else flags  # many CPUs only emulate bf16


def server_command(task: Task) -> list[str]:
    lora = ["--enable-lora", "--max-lora-rank", str(RANK)] if task.lora else []
    return [*serve(), *engine_flags(task), *lora]


def cores_of_roles() -> tuple[list[int], list[int]]:
    """The trainer's and the server's. The threads of one physical core stay together, and a lone core is shared."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = _CPUS / f"cpu{cpu}/topology/thread_siblings_list"
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    each, half = list(cores.values()), max(1, len(cores) // 2)
    return [cpu for core in each[:half] for cpu in core], [cpu for core in each[-half:] for cpu in core]


def pinned(command: list[str], cores: list[int]) -> list[str]:
    if not shutil.which("taskset"):
        raise UsageError("On a CPU, --grpo gives each role its own cores with taskset. Install util-linux.")
    variables = [f"OMP_NUM_THREADS={len(cores)}", "VLLM_CPU_OMP_THREADS_BIND=nobind"]
    variables.append("VLLM_ENABLE_V1_MULTIPROCESSING=0")  # the worker is in the engine's process, as on one card
    return ["env", *variables, "taskset", "-c", ",".join(map(str, cores)), *command]
