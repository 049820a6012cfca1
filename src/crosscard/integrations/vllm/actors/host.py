"""What an actor that hosts a vLLM engine does for a trainer."""

import uuid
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
            "model_config": {
                "multimodal_config": None if config.model_config.multimodal_config is None else {},
                "max_model_len": config.model_config.max_model_len,
            },
        }

    async def crosscard_rpc(self, method: str, *args: object) -> Any:
        return await self._crosscard_engine().collective_rpc(method, args=args)

    async def crosscard_is_paused(self) -> bool:
        return bool(await self._crosscard_engine().is_paused())

    async def crosscard_abort(self) -> None:
        await self._crosscard_engine().pause_generation(mode="abort")

    async def crosscard_score(self, tokens: list[int]) -> list[float]:
        output = await self._crosscard_generate(tokens, max_tokens=1, prompt_logprobs=0)
        return [at[token].logprob for at, token in zip(output.prompt_logprobs[1:], tokens[1:], strict=True)]

    async def crosscard_decode(self, prompt: list[int], count: int, seed: int) -> tuple[list[int], list[float]]:
        (made,) = (await self._crosscard_generate(prompt, max_tokens=count, logprobs=0, seed=seed)).outputs
        scores = [at[token].logprob for at, token in zip(made.logprobs, made.token_ids, strict=True)]
        return list(made.token_ids), scores

    async def _crosscard_generate(self, prompt: list[int], **sampling: int) -> Any:
        from vllm import SamplingParams

        wanted = SamplingParams(ignore_eos=True, detokenize=False, **sampling)
        outputs = self._crosscard_engine().generate({"prompt_token_ids": prompt}, wanted, uuid.uuid4().hex)
        return [output async for output in outputs][-1]
