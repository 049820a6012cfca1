"""Proves that a server computes with an adapter, by writing large ones where no user's request can meet them."""

import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from msgspec.structs import replace

from crosscard.policy.adapter import A, Probe, Shapes
from crosscard.protocol import AdapterControl
from crosscard.trainer.check import typical

_PROMPT = 2
_DECODED = 10
_SCORED = 96
"""More than the tokens up to which a kernel takes a step for one of decoding."""
_GAINS = (0.5, 2.0, 8.0, 32.0, 128.0)
_LEAST_EFFECT = 0.02
_CLEAR_EFFECT = 2.0
"""A larger probe would show nothing more, and could overflow."""
_MARGIN = 3

_ALWAYS = (
    "{layers} change nothing there. Start it with --enforce-eager, as Intel's vLLM 0.21 compiles LoRA out of the "
    "model; or leave those layers out of target_modules"
)
_IN_DECODING = (
    "{layers} act otherwise when it decodes one request alone than in scoring, as where a fast path reads the base "
    "weights. Turn that path off (`crosscard run --lora` does so for Intel's), or leave those layers out of "
    "target_modules"
)


def obstacle(server: AdapterControl, shapes: Shapes) -> str | None:
    """Why `server` cannot hold an adapter of these shapes, where it could take them merged."""
    with _probing(server, shapes) as probe:
        return server.write_probe(probe).obstacle


def disproof(server: AdapterControl, shapes: Shapes, tokens: Sequence[int]) -> str | None:
    """How `server` fails to compute with an adapter of these shapes, or None where it does so on each kind of layer."""
    failed = defaultdict(list)
    with _probing(server, shapes) as probe:
        silent = set(server.write_probe(probe).silent)
        layers = (name.removesuffix(A) for name in shapes if name.endswith(A))
        for kind, members in _kinds(layer for layer in layers if layer not in silent).items():
            if failure := _failure(server, replace(probe, layers=members), tokens):
                failed[failure].append(repr(kind))
    if not failed:
        return None
    told = ". Its matrices for ".join(how.format(layers=", ".join(kinds)) for how, kinds in failed.items())
    return f"The server at {server.url} holds an adapter, but does not compute with it: its matrices for {told}."


@contextmanager
def _probing(server: AdapterControl, shapes: Shapes) -> Iterator[Probe]:
    probe = Probe(random.SystemRandom().randrange(Probe.NUMBERS), dict(shapes))
    yield probe  # after a failure it stays: no request names it, and the next probe takes its place
    server.write_probe(Probe(probe.number))


def _kinds(layers: Iterable[str]) -> dict[str, list[str]]:
    kinds = defaultdict(list)
    for layer in layers:
        kinds[kind_of(layer)].append(layer)
    return kinds


def kind_of(layer: str) -> str:
    """A layer's name, without its place in the stack."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", layer)


def _failure(server: AdapterControl, probe: Probe, tokens: Sequence[int]) -> str | None:
    """A probe that only decoding meets must move it. Under one that is always there, scoring must agree with it.

    How large a probe must be to stand clear of rounding depends on the model, so it grows until it does.
    """

    def gap(decoding: Probe, scoring: Probe, seed: int) -> float:
        server.write_probe(decoding)
        decoded = server.decode(tokens[:_PROMPT], _DECODED, probe.name, seed)
        if scoring is not decoding:
            server.write_probe(scoring)
        text = [*tokens[:_PROMPT], *decoded.tokens, *tokens, *tokens][: min(_SCORED, server.context - 1)]
        scored = server.score(text, probe.name)[_PROMPT - 1 :][: len(decoded.scores)]
        return typical((torch.tensor(decoded.scores) - torch.tensor(scored))[1:].abs())  # the first is the prompt's

    for seed, gain in enumerate(_GAINS):
        probe = replace(probe, gain=gain)
        # Zeros under the probe's own name, and not the base, or a kernel that kept a copy of the first would pass.
        effect = gap(replace(probe, after_prompt=True), replace(probe, layers=[]), seed)
        if effect < _LEAST_EFFECT and gain < _GAINS[-1]:
            continue
        disagreement = gap(probe, probe, seed)
        if effect > _LEAST_EFFECT and _MARGIN * disagreement < effect:
            return None
        if seed and not (effect < _CLEAR_EFFECT and disagreement < _CLEAR_EFFECT):
            break
    return _ALWAYS if max(effect, disagreement) < _CLEAR_EFFECT / 10 else _IN_DECODING
