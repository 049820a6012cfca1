"""Notes what a worker's model holds once it is loaded, before any forward pass can add to that."""

from types import ModuleType
from typing import Any

from crosscard.integrations import patching
from crosscard.model.copies import Copies


def install() -> None:
    patching.apply("loaded", _patch)


def _patch(module: ModuleType) -> None:
    module.WorkerWrapperBase.load_model = _load_model


def _load_model(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    result = wrapper.worker.load_model(*args, **kwargs)
    Copies.of(wrapper.worker.get_model())
    return result
