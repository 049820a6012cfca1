"""Proves that a server computes with an adapter, by writing large ones where no user's request can meet them."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from msgspec.structs import replace

from crosscard.policy.adapter import A, Probe, Shapes, kind_of
from crosscard.protocol import Answer, WriteProbe
from crosscard.text import printable
from crosscard.trainer.check import typical
from crosscard.trainer.member import Member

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


def obstacle(member: Member[Any], shapes: Shapes) -> str | None:
    """Why `member` cannot hold an adapter of these shapes, where it could take them merged."""
    with _probing(member, shapes) as probe:
        found = _write(member, probe).obstacle
    return found and printable(f"{member.url}: {found}")


def disproof(member: Member[Any], shapes: Shapes, tokens: Sequence[int]) -> str | None:
    """How `member` fails to compute with an adapter of these shapes, or None where it does so on each kind of layer."""
    failed = defaultdict(list)
    with _probing(member, shapes) as probe:
        silent = set(_write(member, probe).silent)
        layers = (name.removesuffix(A) for name in shapes if name.endswith(A))
        for kind, members in _kinds(layer for layer in layers if layer not in silent).items():
            if failure := _failure(member, replace(probe, layers=members), tokens):
                failed[failure].append(repr(kind))
    if not failed:
        return None
    told = ". Its matrices for ".join(how.format(layers=", ".join(kinds)) for how, kinds in failed.items())
    return f"The server at {member.url} holds an adapter, but does not compute with it: its matrices for {told}."


@contextmanager
def _probing(member: Member[Any], shapes: Shapes) -> Iterator[Probe]:
    probe = Probe(random.SystemRandom().randrange(Probe.NUMBERS), dict(shapes))
    yield probe  # after a failure it stays: no request names it, and the next probe takes its place
    _write(member, Probe(probe.number))


def _write(member: Member[Any], probe: Probe) -> Answer:
    return member.ask(WriteProbe(probe), "take a probe")


def _kinds(layers: Iterable[str]) -> dict[str, list[str]]:
    kinds = defaultdict(list)
    for layer in layers:
        kinds[kind_of(layer)].append(layer)
    return kinds


def _failure(member: Member[Any], probe: Probe, tokens: Sequence[int]) -> str | None:
    """A probe that only decoding meets must move it. Under one that is always there, scoring must agree with it.

    How large a probe must be to stand clear of rounding depends on the model, so it grows until it does.
    """

    def gap(decoding: Probe, scoring: Probe, seed: int) -> float:
        _write(member, decoding)
        made, decoded = member.server.decode(tokens[:_PROMPT], _DECODED, seed, probe.number)
        if scoring is not decoding:
            _write(member, scoring)
        text = [*tokens[:_PROMPT], *made, *tokens, *tokens][: min(_SCORED, member.server.status.context - 1)]
        scored = member.server.score(text, probe.number)[_PROMPT - 1 :][: len(decoded)]
        return typical((torch.tensor(decoded) - torch.tensor(scored))[1:].abs())  # the first is the prompt's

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
    acts = max(effect, disagreement) > _CLEAR_EFFECT / 10 or disagreement > _MARGIN * max(effect, _LEAST_EFFECT)
    return _IN_DECODING if acts else _ALWAYS
