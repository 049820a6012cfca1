"""What an actor that hosts a vLLM engine does for a trainer."""

from typing import Any

import msgspec

from crosscard.errors import UsageError
from crosscard.integrations.vllm.opt_in import uses_crosscard
from crosscard.protocol import Answer


class EngineHost:
    """Mixed into a framework's actor class. It does what a server's route does."""

    def _crosscard_engine(self) -> Any:
        """The actor's `AsyncLLM`."""
        raise NotImplementedError

    async def crosscard_answer(self, call: object, address: str, token: str) -> Any:
        """The engine starts before its trainer has an address, so the address comes with each call."""
        from crosscard.integrations.vllm.front_end import VLLMFrontEnd

        if uses_crosscard((client := self._crosscard_engine()).vllm_config):
            return msgspec.to_builtins(await VLLMFrontEnd(client, "ray", address, token).answer(call))
        refusal = UsageError(
            "Its workers lack crosscard's extension, as their worker_extension_cls was replaced. Leave that unset, "
            "or have your class inherit from the one that crosscard sets."
        )
        return msgspec.to_builtins(Answer.failed(refusal))
