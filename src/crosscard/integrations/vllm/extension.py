"""The calls that a trainer makes on a server's workers through `/collective_rpc`.

vLLM imports this module only where crosscard is the server's weight-transfer backend or its worker extension.
"""

from typing import Any

import msgspec
from vllm.v1.worker.worker_base import WorkerWrapperBase

from crosscard.integrations.vllm.endpoint import Endpoint


class WorkerExtension:
    """For `--worker-extension-cls`, where vLLM has no weight-transfer API."""

    def crosscard_status(self) -> dict[str, Any]:
        return Endpoint.of(self).answer()

    def crosscard_prepare(self, request: str = "{}") -> dict[str, Any]:
        endpoint = Endpoint.of(self)
        return endpoint.answer(lambda: endpoint.prepare(msgspec.json.decode(request)))

    def crosscard_update(self) -> dict[str, Any]:
        endpoint = Endpoint.of(self)
        return endpoint.answer(endpoint.update)


def _sleep(wrapper: Any, level: int = 1, **options: Any) -> Any:
    endpoint = Endpoint.of(wrapper.worker)
    endpoint.target.asleep = {"weights", "kv_cache"}
    if level > 1:  # the weights are discarded, so the next version must come whole
        endpoint.close()
    return wrapper.worker.sleep(level, **options)


def _wake_up(wrapper: Any, tags: list[str] | None = None, **options: Any) -> Any:
    result = wrapper.worker.wake_up(tags, **options)
    target = Endpoint.of(wrapper.worker).target
    target.asleep -= set(tags or target.asleep)
    return result


# A worker keeps no record of being asleep, and an extension may not override its methods. Every call reaches a
# worker through this wrapper, whatever the worker's class.
WorkerWrapperBase.sleep = _sleep
WorkerWrapperBase.wake_up = _wake_up
