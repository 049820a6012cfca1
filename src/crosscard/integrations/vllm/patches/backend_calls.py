"""Gives the workers of a server with the crosscard backend the calls that the worker extension has."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from crosscard.integrations import patching
from crosscard.integrations.vllm.extension import WorkerExtension
from crosscard.integrations.vllm.opt_in import uses_backend
from crosscard.integrations.vllm.worker import VLLMReceiver


def install() -> None:
    patching.apply("backend-calls", _patch)


def _patch(module: ModuleType) -> None:
    wrapper = module.WorkerWrapperBase
    for name, call in vars(WorkerExtension).items():
        if name.startswith("crosscard_"):
            setattr(wrapper, name, _forward(call))
    wrapper.start_weight_update = _forward(_start_weight_update)
    wrapper.init_weight_transfer_engine = _forward(
        lambda worker, init_info: worker.init_weight_transfer_engine(init_info)
    )


def _forward(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        worker = wrapper.worker
        if worker.weight_transfer_engine is not None and uses_backend(worker.vllm_config):
            worker.weight_transfer_engine.receiver = VLLMReceiver.of(worker)  # vLLM does not tell an engine its worker
        return method(worker, *args, **kwargs)

    return call


def _start_weight_update(worker: Any, *_: Any, **__: Any) -> None:
    VLLMReceiver.of(worker).start_update()
