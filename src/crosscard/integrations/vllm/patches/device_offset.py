"""`VLLM_XPU_DEVICE_OFFSET`: an XPU worker binds `local_rank + offset`, with every card left visible.

The offset goes into the worker's `local_rank`, as vLLM's own data-parallel shard does. vLLM derives the bound device,
the properties query and every process group's device from that one number, so they cannot disagree.
"""

import functools
import inspect
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from crosscard.errors import UsageError
from crosscard.integrations import patching

VARIABLE = "VLLM_XPU_DEVICE_OFFSET"


def install() -> None:
    patching.skip("offset-variable", "device-offset", "first-rank")
    if VARIABLE not in os.environ:
        return
    from vllm import envs

    # Either vLLM has gained the variable, or this is a second call.
    if VARIABLE in envs.environment_variables:
        return
    patching.apply("offset-variable", lambda envs: envs.environment_variables.update({VARIABLE: _read}))
    if _read() != 0:
        patching.apply("device-offset", _patch)


def _read() -> int | None:
    try:
        return int(os.environ.get(VARIABLE, "").strip() or 0)
    except ValueError:
        return None


def _patch(module: ModuleType) -> None:
    if VARIABLE in inspect.getsource(module):  # a vendor's build that reads the variable without listing it
        raise patching.NotNeeded
    init_device: Callable[[Any], None] = module.XPUWorker.init_device

    @functools.wraps(init_device)
    def init_device_at_offset(worker: Any) -> None:
        import torch

        count = torch.xpu.device_count()
        offset = _checked_offset(worker, count)
        worker.local_rank += offset
        patching.apply("first-rank", functools.partial(_count_first_rank_from, offset))
        try:
            init_device(worker)
        except AssertionError:
            # Only vLLM knows the data-parallel shard. It has added it by now, and checked before binding.
            _require_index(worker.local_rank, count)
            raise

    module.XPUWorker.init_device = init_device_at_offset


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


def _count_first_rank_from(offset: int, parallel_state: Any) -> None:
    def is_local_first_rank() -> bool:
        return parallel_state._WORLD is None or bool(parallel_state._WORLD.local_rank == offset)

    parallel_state.is_local_first_rank = is_local_first_rank
