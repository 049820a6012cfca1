"""The worker extension of an engine in a Ray actor. A framework's own extension is mixed with it."""

import os

from crosscard.integrations.vllm.extension import WorkerExtension
from crosscard.integrations.vllm.worker import VLLMReceiver


class ActorExtension(WorkerExtension):
    """The engine starts before its trainer has an address, so the address follows through Ray."""

    # The underscore keeps it from HTTP callers, as the patch `rpc-guard` admits an extension's public methods alone.
    def _crosscard_allow(self, address: str, token: str) -> None:
        receiver = VLLMReceiver.of(self)
        if (address, token) != (receiver.address, os.environ.get("CROSSCARD_TOKEN")):
            receiver.close()
            receiver._allowed, os.environ["CROSSCARD_TOKEN"] = address, token
