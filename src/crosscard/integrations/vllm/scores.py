"""Has a vLLM server score given tokens, and sample a few of its own."""

import math
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from crosscard.errors import ProtocolError, UsageError
from crosscard.protocol import Decoded
from crosscard.trainer.http_api import ErrorReply, HttpApi

# A request that leaves one of these out gets the model's own default.
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_NEUTRAL |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
_ANY_VOCABULARY = 1 << 24


class Scorer:
    """`model_config` is the server's, as far as it is known."""

    def __init__(self, api: HttpApi, model_config: Mapping[str, Any]) -> None:
        self._api, self._config = api, model_config

    def score(self, tokens: Sequence[int], adapter: str | None) -> list[float]:
        try:
            (choice,) = self._complete(adapter, prompt=list(tokens), max_tokens=1, prompt_logprobs=0, top_k=1)
        except ErrorReply as refusal:  # as from vLLM 0.36, where lm_head takes adapters
            if refusal.status != 400:
                raise
            return self._score_prefixes(tokens, adapter)
        with self._reading():
            positions = zip(choice["prompt_logprobs"][1:], tokens[1:], strict=True)
            return _floats(at[str(token)]["logprob"] for at, token in positions)

    def decode(self, prompt: Sequence[int], count: int, adapter: str | None, seed: int) -> Decoded:
        (choice,) = self._complete(adapter, prompt=list(prompt), max_tokens=count, logprobs=0, seed=seed)
        with self._reading():
            tokens = [int(token.removeprefix("token_id:")) for token in choice["logprobs"]["tokens"]]
            return Decoded(tokens, _floats(choice["logprobs"]["token_logprobs"]))

    def _score_prefixes(self, tokens: Sequence[int], adapter: str | None) -> list[float]:
        prefixes = [list(tokens[:end]) for end in range(1, len(tokens))]
        wanted = {"logprobs": 0, "logprob_token_ids": sorted(set(tokens)), "cache_salt": secrets.token_hex()}
        choices = self._complete(adapter, prompt=prefixes, max_tokens=1, **wanted)
        with self._reading():
            nexts = zip(choices, tokens[1:], strict=True)
            return _floats(each["logprobs"]["top_logprobs"][0][f"token_id:{token}"] for each, token in nexts)

    def _complete(self, adapter: str | None, **fields: object) -> Any:
        if str(mode := self._config.get("logprobs_mode")).endswith("logits"):
            raise UsageError(
                f"The server at {self._api.url} has --logprobs-mode {mode}, and the check needs log-probabilities. "
                "Change that, or pass check=None."
            )
        # Under --return-sampling-mask, a request must name a top k. Its seed spares the server's own generator.
        body: dict[str, object] = {
            "top_k": _ANY_VOCABULARY if self._config.get("return_sampling_mask") else -1,
            "seed": 0,
        }
        body |= {"ignore_eos": True, "return_tokens_as_token_ids": True} | ({"model": adapter} if adapter else {})
        reply = self._api.request("POST", "/v1/completions", _NEUTRAL | body | fields)
        with self._reading():
            return reply["choices"]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError):
            raise ProtocolError(
                f"The server at {self._api.url} gave no log-probabilities for a prompt. See its log."
            ) from None


def _floats(scores: Iterable[float | None]) -> list[float]:
    return [math.nan if score is None else float(score) for score in scores]
