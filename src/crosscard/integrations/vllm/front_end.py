"""A vLLM server's `AsyncLLM`, as a trainer calls it: through HTTP, or through a Ray actor."""

import asyncio
import inspect
import math
import secrets
from collections.abc import Awaitable
from typing import Any, TypeVar

import msgspec
import vllm
from msgspec.structs import replace
from vllm import SamplingParams

from crosscard.errors import PeerLostError, UsageError
from crosscard.integrations import patching
from crosscard.integrations.vllm import adapter
from crosscard.integrations.vllm.engine import ClientEngine, on_every_engine
from crosscard.integrations.vllm.opt_in import pauses_in_front_end
from crosscard.integrations.vllm.patches import adapter as adapter_patches
from crosscard.integrations.vllm.patches import core, stamps
from crosscard.integrations.vllm.patches.probe_alone import OWN_REQUEST
from crosscard.protocol import Answer, Call, Decoded, Generate, Status, joined
from crosscard.server.gate import FrontEnd

T = TypeVar("T")

_ANSWER = msgspec.msgpack.Decoder(Answer)
_ALIVE_SECONDS = 0.25
_ANY_VOCABULARY = 1 << 24


class VLLMFrontEnd(FrontEnd):
    """Its agents look for a trainer at `address`, at their CROSSCARD_ADDRESS, or else at a private socket `name`."""

    def __init__(self, client: Any, name: str, address: str | None = None, token: str | None = None) -> None:
        self._client, self._place = client, (name, address, token)
        self.stamps_itself = stamps.FRONT_END.state != patching.APPLIED
        self._engine = ClientEngine.of(client) if pauses_in_front_end() else None

    async def ask_agents(self, call: Call) -> Answer:
        return await self._while_alive(self._ask(call))

    async def generate(self, call: Generate) -> Decoded:
        return await self._while_alive(self._generate(call))

    async def _while_alive(self, work: Awaitable[T]) -> T:
        """For an engine that has died, vLLM raises errors of its own, or never answers."""
        asked = asyncio.ensure_future(work)
        while not (asked.done() or self._client.errored):
            await asyncio.wait([asked], timeout=_ALIVE_SECONDS)
        if not asked.done() or (asked.exception() and self._client.errored):
            asked.cancel()
            raise PeerLostError("The server's engine has died. See its log, and start it again.")
        return asked.result()

    async def _ask(self, call: Call) -> Answer:
        if self._engine is not None:
            self._engine.agent.attend(*self._place)
            return await asyncio.to_thread(self._engine.agent.answer, call)
        if core.COMMIT.state.startswith(patching.MISSING):
            return Answer(Status())
        answers = await on_every_engine(self._client, core.AGENT_CALL, msgspec.msgpack.encode(call), *self._place)
        return joined(list(map(_ANSWER.decode, answers)))

    def describe(self, status: Status) -> Status:
        model = self._client.vllm_config.model_config
        patches = patching.across([patching.states("vllm"), status.patches])
        adapts = all(patches[each.name] == patching.APPLIED for each in adapter_patches.NEEDED)
        return replace(
            status,
            release=vllm.__version__,
            model_name=model.served_model_name,
            checkpoint=model.model,
            dtype=str(model.dtype),
            context=model.max_model_len,
            adapter=status.adapter if adapts else None,
            patches=patches,
            refusal=patching.refusal(patches) or self._obstacle(),
        )

    async def _generate(self, call: Generate) -> Decoded:
        config = self._client.vllm_config
        if str(mode := config.model_config.logprobs_mode).endswith("logits"):
            raise UsageError(
                f"The server has --logprobs-mode {mode}, and the check needs log-probabilities. Change that, or pass "
                "check=None."
            )
        if call.count:
            (made,) = (await self._sample(call, call.prompt, max_tokens=call.count, logprobs=0)).outputs
            return _decoded(made.token_ids, made.logprobs)
        tokens = call.prompt[1:]
        if not _refuses_prompt_scores(config.lora_config):
            output = await self._sample(call, call.prompt, max_tokens=1, prompt_logprobs=0)
            return _decoded(tokens, output.prompt_logprobs[1:])
        prefixes = (
            self._sample(call, call.prompt[:end], max_tokens=1, logprobs=1, logprob_token_ids=[token])
            for end, token in enumerate(tokens, 1)
        )
        return _decoded(tokens, [each.outputs[0].logprobs[0] for each in await asyncio.gather(*prefixes)])

    async def _sample(self, call: Generate, prompt: list[int], **wanted: Any) -> Any:
        # Under --return-sampling-mask, a request must name a top k. Its seed spares the server's own generator.
        if getattr(self._client.vllm_config.model_config, "return_sampling_mask", False):
            wanted["top_k"] = _ANY_VOCABULARY
        params = SamplingParams(seed=call.seed, ignore_eos=True, detokenize=False, **wanted)
        given = {"type": "token", "prompt_token_ids": prompt, "cache_salt": secrets.token_hex()}
        probe = None if call.probe is None else adapter.probe_request(call.probe)
        outputs = self._client.generate(given, params, OWN_REQUEST + secrets.token_hex(8), lora_request=probe)
        output = [each async for each in outputs][-1]
        if output.outputs[0].finish_reason == "abort":
            raise PeerLostError("The server aborted the check's request. Sync again.")
        return output

    def _obstacle(self) -> str | None:
        if self._engine is not None and getattr(self._client.engine_core, "client_count", 1) > 1:
            return "This vLLM pauses in one front end alone. Give it --api-server-count 1, or use vLLM 0.21 or later."
        if getattr(self._client.vllm_config.speculative_config, "rejection_sample_method", None) == "synthetic":
            return "Under rejection_sample_method 'synthetic', its samples are not the policy's. Leave that out."
        return None


def _refuses_prompt_scores(lora_config: Any) -> bool:
    """As vLLM does from 0.36, where lm_head takes adapters."""
    if not inspect.ismethod(validate := getattr(lora_config, "validate_prompt_logprobs", None)):
        return False
    from vllm.exceptions import VLLMValidationError

    try:
        validate(SamplingParams(prompt_logprobs=0))
    except VLLMValidationError:
        return True
    return False


def _decoded(tokens: Any, positions: Any) -> Decoded:
    scores = (at[token].logprob for token, at in zip(tokens, positions, strict=True))
    return Decoded(list(tokens), [score if math.isfinite(score) else None for score in scores])
