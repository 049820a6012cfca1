"""Gives a worker its agent's call, and notes what vLLM's own calls do to its weights and memory.

An extension may not override a worker's methods, and each kind of card has a class of its own. But every call reaches
a worker through its wrapper. These apply only in a server that uses crosscard.
"""

from collections.abc import Callable
from typing import Any

from crosscard.integrations.patching import ALL_VLLM, Patch
from crosscard.integrations.vllm.opt_in import WORKER_CALL, uses_backend

_WORKER = ("vllm.v1.worker.gpu_worker",)

SLEEP = Patch(
    "sleep",
    "vllm",
    _WORKER,
    "A sync must know when the weights are asleep, discarded or reloaded.",
    ALL_VLLM,
    "refuse",
    needs=("Worker.sleep", "Worker.wake_up", "Worker.reload_weights"),
)
LOADED = Patch(
    "loaded",
    "vllm",
    _WORKER,
    "Copies of the weights that a forward pass makes can be renewed only if the model was seen before its first.",
    ALL_VLLM,
    "report",
    needs=("Worker.load_model", "Worker.get_model"),
)
BACKEND_CALLS = Patch(
    "backend-calls",
    "vllm",
    _WORKER,
    "The backend needs its worker, and calls that carry a reply.",
    "0.21 to 0.36",
    "stop",
    needs=("Worker.init_weight_transfer_engine", "Worker.update_weights"),
)


def _intercept(patch: Patch, name: str) -> Callable[[Callable[..., Any]], None]:
    """The function gets the worker, and the arguments of a call to its method `name`."""

    def register(function: Callable[..., Any]) -> None:
        @patch.changes
        def change(_: object) -> None:
            from vllm.v1.worker.worker_base import WorkerWrapperBase

            if "__getattr__" not in vars(WorkerWrapperBase) or name in vars(WorkerWrapperBase):
                raise AttributeError(f"WorkerWrapperBase no longer passes {name} on to its worker")
            setattr(WorkerWrapperBase, name, lambda wrapper, *args, **kwargs: function(wrapper.worker, *args, **kwargs))

    return register


def _ours(worker: Any) -> Any:
    from crosscard.integrations.vllm.worker import VLLMWorker

    return VLLMWorker.of(worker)


def note_loaded(model: Any, where: Any) -> None:
    """Before the model's first forward pass."""
    from crosscard.model.copies import Copies
    from crosscard.sync.codec import kernel_fault
    from crosscard.sync.device import Device

    Copies.of(model)
    if (device := Device(where)).is_card:
        kernel_fault(device.where, "receiver")  # compile them now, and not in the first sync


@_intercept(LOADED, "load_model")
def _load_model(worker: Any, *args: Any, **kwargs: Any) -> Any:
    result = worker.load_model(*args, **kwargs)
    note_loaded(worker.get_model(), worker.model_runner.device)
    return result


@_intercept(SLEEP, "sleep")
def _sleep(worker: Any, level: int = 1, **options: Any) -> Any:
    _ours(worker).fall_asleep({"weights", "kv_cache"}, discards=level > 1)
    return worker.sleep(level, **options)


@_intercept(SLEEP, "discard")
def _discard(worker: Any, tags: tuple[str, ...], **options: Any) -> Any:
    """What `/release_kv_cache_memory` calls. Even after a failure, vLLM takes the memory to be asleep."""
    _ours(worker).fall_asleep(set(tags), discards="weights" in tags)
    return worker.discard(tags, **options)


@_intercept(SLEEP, "wake_up")
def _wake_up(worker: Any, tags: list[str] | None = None, **options: Any) -> Any:
    result, target = worker.wake_up(tags, **options), _ours(worker).target
    target.asleep -= set(tags or target.asleep)
    return result


@_intercept(SLEEP, "reload_weights")
def _reload_weights(worker: Any, *args: Any, **options: Any) -> Any:
    """vLLM's own way to bring discarded weights back."""
    (ours := _ours(worker)).lose_version()
    result = worker.reload_weights(*args, **options)
    if ours.adapter:
        ours.adapter.base_discarded = False
    return result


@_intercept(BACKEND_CALLS, WORKER_CALL)
def _call(worker: Any, call: bytes) -> Any:
    return _ours(worker).answer(call)


@_intercept(BACKEND_CALLS, "init_weight_transfer_engine")
def _init_weight_transfer_engine(worker: Any, init_info: Any) -> Any:
    if worker.weight_transfer_engine is not None and uses_backend(worker.vllm_config):
        worker.weight_transfer_engine.worker = _ours(worker)  # vLLM does not tell a backend its worker
    return worker.init_weight_transfer_engine(init_info)


@_intercept(BACKEND_CALLS, "start_weight_update")
def _start_weight_update(worker: Any, *_: Any, **__: Any) -> None:
    _ours(worker).start_update()
