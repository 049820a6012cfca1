"""What a server says of its model once it has seen a trainer's manifest."""

from collections.abc import Sequence
from typing import Any

import msgspec

_NOISE_OF_8_BITS = 0.04
_NOISE_OF_4_BITS = 0.12


def noise_of(bits: float) -> float:
    """The relative error of values that are quantised to this width. An 8-bit float keeps only four of its bits."""
    return max(_NOISE_OF_8_BITS, _NOISE_OF_4_BITS * 2.0 ** (4 - bits))


class ServedModel(msgspec.Struct, frozen=True):
    """Fields may be added, with defaults."""

    settings: dict[str, Any] = {}
    """Its config and what it adds to a request, for `settings.differences`."""
    noise: float = 0.0
    """The relative error that its dtype or quantisation leaves in a layer's output."""
    tied: bool = False
    """Whether its output layer is its input embedding."""
    ties: tuple[tuple[str, str], ...] = ()
    """Pairs of the trainer's tensors that it holds as one."""
    spare: tuple[str, ...] = ()
    """The trainer's tensors that it does without: it preserves its own, or runs no tower for them."""
    buffers: tuple[str, ...] = ()
    """The trainer's tensors that it holds as buffers, which may be infinite, as masks and bounds are."""


def merged(workers: Sequence[ServedModel | None]) -> ServedModel | None:
    """One server's model, of which each pipeline stage sees a part."""
    parts = [part for part in workers if part is not None]
    if not parts:
        return None
    return msgspec.structs.replace(
        parts[0],
        noise=max(part.noise for part in parts),
        tied=any(part.tied for part in parts),
        ties=tuple(sorted({pair for part in parts for pair in part.ties})),
        spare=tuple(sorted({name for part in parts for name in part.spare})),
        buffers=tuple(sorted({name for part in parts for name in part.buffers})),
    )
