"""The calls that a trainer makes on a server's workers through `/collective_rpc`.

vLLM imports this module only where crosscard is the server's weight-transfer backend or its worker extension.
"""

from typing import Any

import msgspec

from crosscard.integrations.vllm import readback
from crosscard.integrations.vllm.patches import loaded, sleep
from crosscard.integrations.vllm.worker import VLLMReceiver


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


loaded.install()
sleep.install()
