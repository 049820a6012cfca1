"""The calls that a trainer makes on a server's workers through `/collective_rpc`.

vLLM imports this module only where crosscard is the server's weight-transfer backend or its worker extension.
"""

from typing import Any

import msgspec

from crosscard.integrations.vllm import readback
from crosscard.integrations.vllm.adapter import base
from crosscard.integrations.vllm.adapter.target import VLLMAdapterTarget
from crosscard.integrations.vllm.patches import loaded, sleep
from crosscard.integrations.vllm.worker import VLLMReceiver
from crosscard.policy.adapter import Probe
from crosscard.policy.base import BaseAnswer, BaseQuery


class WorkerExtension:
    """For `--worker-extension-cls`, where vLLM takes no plugin's weight-transfer backend."""

    def crosscard_status(self) -> dict[str, Any]:
        return VLLMReceiver.of(self).answer()

    def crosscard_prepare(self, request: str = "{}") -> dict[str, Any]:
        receiver = VLLMReceiver.of(self)
        return receiver.answer(lambda: receiver.prepare(msgspec.json.decode(request)), describing=True)

    def crosscard_update(self) -> dict[str, Any]:
        receiver = VLLMReceiver.of(self)
        return receiver.answer(receiver.update)

    def crosscard_read_back(self, manifest: str = "[]") -> dict[str, Any]:
        return readback.answer(self, manifest)

    def crosscard_probe(self, probe: str) -> dict[str, Any]:
        return VLLMReceiver.of(self).ask_adapter(lambda adapter: adapter.probe(msgspec.json.decode(probe, type=Probe)))

    def crosscard_read_base(self: Any, query: str) -> dict[str, Any]:
        receiver = VLLMReceiver.of(self)

        def read(adapter: VLLMAdapterTarget) -> BaseAnswer:
            asked = msgspec.json.decode(query, type=BaseQuery)
            return base.read(self.get_model(), self.vllm_config, receiver.target, asked, adapter.base_is_lost)

        return receiver.ask_adapter(read)

    def crosscard_condemn(self, why: str = "") -> dict[str, Any]:
        receiver = VLLMReceiver.of(self)
        return receiver.answer(lambda: receiver.condemn(why))


loaded.install()
sleep.install()
