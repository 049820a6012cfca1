"""Notes which of a worker's memory is asleep, so that a sync never writes to memory that is gone.

A worker keeps no record of that, and an extension may not override its methods. Every call reaches a worker through
its wrapper, whatever the worker's class.
"""

from types import ModuleType
from typing import Any

from crosscard.integrations import patching
from crosscard.integrations.vllm.worker import VLLMReceiver


def install() -> None:
    patching.apply("sleep", _patch)


def _patch(module: ModuleType) -> None:
    module.WorkerWrapperBase.sleep = _sleep
    module.WorkerWrapperBase.wake_up = _wake_up
    module.WorkerWrapperBase.discard = _discard
    module.WorkerWrapperBase.reload_weights = _reload_weights


def _sleep(wrapper: Any, level: int = 1, **options: Any) -> Any:
    receiver = VLLMReceiver.of(wrapper.worker)
    receiver.target.asleep = {"weights", "kv_cache"}
    if level > 1:
        receiver.lose_weights()
    return wrapper.worker.sleep(level, **options)


def _discard(wrapper: Any, tags: tuple[str, ...], **options: Any) -> Any:
    """What `/release_kv_cache_memory` calls. Even after a failure, vLLM takes the memory to be asleep."""
    receiver = VLLMReceiver.of(wrapper.worker)
    receiver.target.asleep |= set(tags)
    if "weights" in tags:
        receiver.lose_weights()
    return wrapper.worker.discard(tags, **options)


def _reload_weights(wrapper: Any, *args: Any, **options: Any) -> Any:
    """vLLM's own way to bring discarded weights back."""
    result = wrapper.worker.reload_weights(*args, **options)
    if adapter := VLLMReceiver.of(wrapper.worker).adapter:
        adapter.base_discarded = False
    return result


def _wake_up(wrapper: Any, tags: list[str] | None = None, **options: Any) -> Any:
    result = wrapper.worker.wake_up(tags, **options)
    target = VLLMReceiver.of(wrapper.worker).target
    target.asleep -= set(tags or target.asleep)
    return result
