"""`VLLM_XPU_DEVICE_OFFSET`: an XPU worker binds `local_rank + offset`, with every card left visible.

The offset goes into the worker's `local_rank`, as vLLM's own data-parallel shard does. vLLM derives the bound device,
the properties query and every process group's device from that one number, so they cannot disagree.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from crosscard.errors import UsageError
from crosscard.integrations.patching import ALL_VLLM, Patch

VARIABLE = "VLLM_XPU_DEVICE_OFFSET"

OFFSET_VARIABLE = Patch(
    "offset-variable",
    "vllm",
    ("vllm.envs",),
    f"`{VARIABLE}` must key the compile cache, whose code names a card.",
    ALL_VLLM,
    "stop",
    needs=("environment_variables",),
)
DEVICE_OFFSET = Patch(
    "device-offset",
    "vllm",
    ("vllm.v1.worker.xpu_worker",),
    f"Under `{VARIABLE}`, a worker must bind a later card than its rank.",
    ALL_VLLM,
    "stop",
)
FIRST_RANK = Patch(
    "first-rank",
    "vllm",
    ("vllm.distributed.parallel_state",),
    "vLLM logs once-only messages from local rank 0, which under an offset no worker is.",
    ALL_VLLM,
    "report",
    needs=("is_local_first_rank", "_WORLD"),
)


def install() -> None:
    if VARIABLE not in os.environ:
        return
    from vllm import envs

    # Either vLLM has gained the variable, or this is a second call.
    if VARIABLE in envs.environment_variables:
        return
    OFFSET_VARIABLE.apply()
    if _read() != 0:
        DEVICE_OFFSET.apply()


def _read() -> int | None:
    try:
        return int(os.environ.get(VARIABLE, "").strip() or 0)
    except ValueError:
        return None


@OFFSET_VARIABLE.changes
def _list_variable(envs: Any) -> None:
    offset = _read()
    envs.environment_variables[VARIABLE] = lambda: offset


@DEVICE_OFFSET.wraps("XPUWorker.init_device")
def _init_device(init_device: Callable[[], None], worker: Any) -> None:
    import torch

    count = torch.xpu.device_count()
    worker.local_rank += _checked_offset(worker, count)
    FIRST_RANK.apply()
    try:
        with _unset():  # or a vendor's build that reads the variable, without listing it, would add it again
            init_device()
    except AssertionError:
        # Only vLLM knows the data-parallel shard. It has added it by now, and checked before binding.
        _require_index(worker.local_rank, count)
        raise


@contextmanager
def _unset() -> Iterator[None]:
    value = os.environ.pop(VARIABLE)
    try:
        yield
    finally:
        os.environ[VARIABLE] = value


def _checked_offset(worker: Any, count: int) -> int:
    offset, parallel = _read(), worker.parallel_config
    if offset is None or offset < 0:
        raise _refusal(count, "is not a whole number from 0 up. Give the index of the server's first card")
    if "ray" in (parallel.distributed_executor_backend, parallel.data_parallel_backend):
        raise _refusal(count, "clashes with Ray, which assigns and masks cards itself. Unset it, or do without Ray")
    if (assigned := getattr(parallel, "assigned_physical_gpu_ids", None)) is not None:
        raise _refusal(count, f"clashes with --device-ids {','.join(map(str, assigned))}. Use one of them")
    # Every rank checks the last one, so that none is left waiting for a peer that has failed.
    launched_outside = parallel.distributed_executor_backend == "external_launcher"
    _require_index(offset + max(worker.local_rank, 0 if launched_outside else parallel.local_world_size - 1), count)
    return offset


def _require_index(index: int, count: int) -> None:
    if index < count:
        return
    remedy = "Lower it, or use fewer workers"
    if mask := os.environ.get("ZE_AFFINITY_MASK"):
        remedy += (
            f". It counts within ZE_AFFINITY_MASK={mask}. Older vLLM, up to 0.21, sets that mask itself for each "
            "data-parallel engine; there, drop the offset and give the server a mask"
        )
    raise _refusal(count, f"puts a worker on xpu:{index}, which is out of range. {remedy}")


def _refusal(count: int, why: str) -> UsageError:
    return UsageError(f"{VARIABLE}={os.environ[VARIABLE]}, with {count} XPU card(s) visible, {why}.")


@FIRST_RANK.changes
def _count_first_rank_from_offset(parallel_state: Any) -> None:
    offset = _read()

    def is_local_first_rank() -> bool:
        return parallel_state._WORLD is None or bool(parallel_state._WORLD.local_rank == offset)

    parallel_state.is_local_first_rank = is_local_first_rank
