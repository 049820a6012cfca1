"""`CROSSCARD_WORKER_MASKS`: each vLLM worker starts under a `ZE_AFFINITY_MASK` of its own, and binds `xpu:0`.

The variable lists one mask entry for each worker on this host. The driver reads a mask once, before a worker's plugins
load, so the parent sets it while it spawns the worker.
"""

import contextlib
import copy
import os
from collections.abc import Callable, Mapping
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any
from unittest import mock

from crosscard.errors import UsageError
from crosscard.integrations.patching import ALL_VLLM, Patch

VARIABLE = "CROSSCARD_WORKER_MASKS"
_MASK = "ZE_AFFINITY_MASK"

MASKS_VARIABLE = Patch(
    "masks-variable",
    "vllm",
    ("vllm.envs",),
    f"`{VARIABLE}` must key the compile cache, as other code names cards that a masked worker lacks.",
    ALL_VLLM,
    "stop",
    needs=("environment_variables",),
)
ENGINE_MASKS = Patch(
    "engine-masks",
    "vllm",
    ("vllm.v1.engine.utils",),
    f"Under `{VARIABLE}`, each engine must start with its share of the cards.",
    ALL_VLLM,
    "stop",
    needs=("get_mp_context",),
)
WORKER_MASKS = Patch(
    "worker-masks",
    "vllm",
    ("vllm.v1.executor.multiproc_executor",),
    f"Under `{VARIABLE}`, each worker must start under its own mask.",
    ALL_VLLM,
    "stop",
    needs=("get_mp_context",),
)
MASKED_DEVICE = Patch(
    "masked-device",
    "vllm",
    ("vllm.v1.worker.xpu_worker",),
    "A worker under its own mask must bind `xpu:0`, whatever its rank.",
    ALL_VLLM,
    "stop",
)


def install() -> None:
    if os.environ.get(VARIABLE):
        for patch in MASKS_VARIABLE, ENGINE_MASKS, WORKER_MASKS, MASKED_DEVICE:
            patch.apply()


@MASKS_VARIABLE.changes
def _list_variable(envs: Any) -> None:
    envs.environment_variables[VARIABLE] = lambda: True


class _MaskedProcess(SpawnProcess):
    """A process that starts under its own mask."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._masks = _masks_for(arguments.get("kwargs") or {})

    def start(self) -> None:
        with mock.patch.dict(os.environ, self._masks):
            super().start()


class _MaskingContext(SpawnContext):
    """Always spawns, as a forked child would inherit its parent's view of the cards."""

    Process = _MaskedProcess


def _masks_for(arguments: Mapping[str, Any]) -> dict[str, str]:
    """An engine gets its share of the list, and runs a lone worker in its own process. A worker gets its entry."""
    if "local_dp_rank" in arguments:
        size = arguments["vllm_config"].parallel_config.local_world_size
        first = arguments["local_dp_rank"] * size
    elif "local_rank" in arguments:
        first, size = arguments["local_rank"], 1
    else:
        return {}
    entries = os.environ[VARIABLE].replace(",", " ").split()
    if len(entries) < first + size or len(set(entries)) < len(entries):
        raise UsageError(
            f"{VARIABLE}={os.environ[VARIABLE]} names {len(set(entries))} card(s), and the server needs at least "
            f"{max(first + size, len(entries))}. List a different card for each worker."
        )
    return {_MASK: entries[first], VARIABLE: ",".join(entries[first : first + size])}


@ENGINE_MASKS.changes
@WORKER_MASKS.changes
def _spawn_masked(module: Any) -> None:
    module.get_mp_context = _MaskingContext
    if hasattr(module, "set_device_control_env_var"):
        # Up to 0.21, vLLM cuts each engine's mask from the front end's, which here holds a single card.
        module.set_device_control_env_var = lambda *_: contextlib.nullcontext()


@MASKED_DEVICE.wraps("XPUWorker.init_device")
def _init_device(init_device: Callable[[], None], worker: Any) -> None:
    parallel = worker.parallel_config
    _require_own_card(parallel)
    # vLLM adds the data-parallel shard to the index, and checks that the whole replica is visible. It skips both
    # under Ray, whose workers are masked as ours are. The process groups read another reference to this config.
    worker.parallel_config = copy.copy(parallel)
    worker.parallel_config.data_parallel_backend = "ray"
    worker.local_rank = 0
    try:
        init_device()
    finally:
        worker.parallel_config = parallel


def _require_own_card(parallel: Any) -> None:
    import torch

    if parallel.distributed_executor_backend not in ("mp", "uni") or parallel.data_parallel_backend != "mp":
        raise UsageError(f"{VARIABLE} masks only workers that vLLM spawns itself. Drop Ray or the external launcher.")
    if getattr(parallel, "assigned_physical_gpu_ids", None) is not None:
        raise UsageError(f"{VARIABLE} clashes with --device-ids. Use one of them.")
    entry, mask, count = os.environ[VARIABLE].split(",")[0].strip(), os.environ.get(_MASK), torch.xpu.device_count()
    if mask != entry or count != 1:
        raise UsageError(
            f"This worker should see only card {entry} of {VARIABLE}, but sees {count} XPU card(s) under "
            f"{_MASK}={mask or ''}. Check that the card exists, and start vLLM with {_MASK} set to the first entry."
        )
