"""What a server adds to a request: defaults for sampling, tokens to stop at, and processors of the logits."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

NEUTRAL: dict[str, Any] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "max_new_tokens": 2**31,
}
"""The defaults that a server may take from a generation config, each with the value at which it does nothing."""
_SELDOM_SENT = ("presence_penalty", "frequency_penalty")


class Generation(msgspec.Struct):
    """A server's."""

    sampling: dict[str, Any] = {}
    """Each default that it takes from a generation config or a flag."""
    saved: dict[str, Any] = {}
    """Those of the checkpoint that it started on, which a flag may have overruled."""
    stops: list[int] | None = None
    """The tokens at which it stops, beside its tokenizer's own. None where that is not known."""
    processors: list[str] = []
    has_tokenizer: bool = False
    end_token: str | None = None
    """Its tokenizer's own end of a sequence."""
    tokenizer: str | None = None
    """The folder of its tokenizer, unless that has been written to since."""


def sampling_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults in a generation config."""
    found = NEUTRAL | {name: values[name] for name in NEUTRAL if isinstance(values.get(name), int | float)}
    return found | {"top_k": max(found["top_k"], 0)}


def stops_of(values: Mapping[str, Any]) -> list[int]:
    ids = values.get("eos_token_id")
    return [each for each in (ids if isinstance(ids, list) else [ids]) if isinstance(each, int)]


def of_trainer(config: Any, requests_set_sampling: bool) -> dict[str, Any]:
    """The defaults of a model's generation config that a server's could stand in for."""
    found = sampling_of(getattr(config, "__dict__", {}))
    return {name: found[name] for name in (_SELDOM_SENT if requests_set_sampling else found)}


def against_trainer(own: Mapping[str, Any], server: Generation) -> Iterator[str]:
    """A server that adds nothing samples from the model as it is, which is never a mismatch."""
    for name, value in own.items():
        if (theirs := server.sampling.get(name, value)) not in (value, NEUTRAL[name]):
            yield (
                f"the default {name} is {_shown(value)} in the trainer and {_shown(theirs)} in the server "
                "(start it with no defaults: --generation-config vllm, or --sampling-defaults openai)"
            )
    if server.processors:
        yield f"the server passes its logits through {', '.join(server.processors):.200} (drop --logits-processors)"


def against_checkpoint(values: Mapping[str, Any], server: Generation) -> Iterator[str]:
    """A flag holds for any checkpoint, so the one that the server started on agrees with it too."""
    own = sampling_of(values)
    for name, theirs in server.sampling.items():
        if own.get(name, theirs) not in (theirs, server.saved.get(name)):
            yield f"the default {name} is {_shown(own[name])} in the checkpoint and {_shown(theirs)} in the server"


def _shown(value: Any) -> str:
    return "unset" if value == NEUTRAL["max_new_tokens"] else f"{value!r:.80}"
