"""Has a vLLM server score given tokens."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from crosscard.errors import ProtocolError, UsageError
from crosscard.serving.http_api import HttpApi


def prompt_scores(
    api: HttpApi, model_config: Mapping[str, Any], tokens: Sequence[int], adapter: str | None = None
) -> list[float]:
    """Each token's log-probability after those before it, for as many as the server's context has room for."""
    if str(mode := model_config.get("logprobs_mode")).endswith("logits"):
        raise UsageError(f"The server at {api.url} has --logprobs-mode {mode}, and the check needs log-probabilities.")
    prompt = list(tokens[: model_config.get("max_model_len", len(tokens) + 1) - 1])
    # Under --return-sampling-mask, a request must sample, from a top k. Its seed spares the server's own generator.
    sampling = {"max_tokens": 1, "temperature": 1.0, "top_k": 1, "seed": 0}
    model = {"model": adapter} if adapter else {}
    reply = api.request("POST", "/v1/completions", {"prompt": prompt, "prompt_logprobs": 0, **sampling, **model})
    try:
        positions = reply["choices"][0]["prompt_logprobs"][1:]
        scores = [at[str(token)]["logprob"] for at, token in zip(positions, prompt[1:], strict=True)]
        return [math.nan if score is None else float(score) for score in scores]
    except (LookupError, TypeError, ValueError):
        raise ProtocolError(f"The server at {api.url} gave no log-probabilities for a prompt. See its log.") from None
