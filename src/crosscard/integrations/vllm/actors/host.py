"""What an actor that hosts a vLLM engine does for a trainer."""

from typing import Any

from crosscard.integrations.vllm.opt_in import uses_crosscard

_PARALLEL = ("data_parallel_size", "data_parallel_size_local", "data_parallel_external_lb", "data_parallel_hybrid_lb")


class EngineHost:
    """Mixed into a framework's actor class, whose own relays drop the workers' answers or fix the method."""

    def _crosscard_engine(self) -> Any:
        """The actor's `AsyncLLM`."""
        raise NotImplementedError

    async def crosscard_config(self) -> dict[str, Any] | None:
        """The part of `/server_info` that a control reads, or None if the workers lack crosscard's calls."""
        config = self._crosscard_engine().vllm_config
        if not uses_crosscard(config):
            return None
        return {
            "parallel_config": {name: getattr(config.parallel_config, name) for name in _PARALLEL},
            "model_config": {"multimodal_config": None if config.model_config.multimodal_config is None else {}},
        }

    async def crosscard_rpc(self, method: str, *args: object) -> Any:
        return await self._crosscard_engine().collective_rpc(method, args=args)

    async def crosscard_is_paused(self) -> bool:
        return bool(await self._crosscard_engine().is_paused())
