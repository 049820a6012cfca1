"""vLLM imports this module only where crosscard is the server's weight-transfer backend or its worker extension."""

from crosscard.integrations.vllm.patches import worker_calls
from crosscard.integrations.vllm.worker import VLLMWorker


class WorkerExtension:
    """For `--worker-extension-cls`, where vLLM takes no plugin's weight-transfer backend."""

    def _crosscard_call(self, call: bytes) -> bytes:
        return VLLMWorker.of(self).answer(call)


worker_calls.LOADED.apply()
worker_calls.SLEEP.apply()
