"""`ONEAPI_DEVICE_SELECTOR`, as the SYCL runtime reads it. Level Zero itself, and so oneCCL, ignores it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

SELECTOR = "ONEAPI_DEVICE_SELECTOR"

_BACKENDS = ("*", "level_zero", "opencl", "cuda", "hip", "native_cpu", "offload")
_TYPES = ("gpu", "cpu", "fpga")
_STOI = re.compile(r"[ \t-\r]*([+-]?)0*([0-9]+)")

_Shown = tuple[int, int | None]


@dataclass(frozen=True)
class SelectorReading:
    """What Intel's runtime makes of a value of `ONEAPI_DEVICE_SELECTOR`."""

    shown: tuple[_Shown, ...]
    """(position among the devices that the mask left, tile) in ascending order."""
    warnings: tuple[str, ...] = ()
    fatal: bool = False
    """The runtime refuses the value."""
    numbered: bool = False
    """The value depends on what the mask leaves, so it changes its meaning when the mask does."""


def read_selector(value: str | None, tiles: Sequence[int]) -> SelectorReading:
    """What `value` shows of the Level Zero GPUs that the mask left, which have `tiles[position]` tiles each."""
    everything: list[_Shown] = [(position, None) for position in range(len(tiles))]
    if value is None:
        return SelectorReading(tuple(everything))
    if not value:
        return SelectorReading(tuple(everything), (f"{SELECTOR} is empty, which hides no card. Unset it.",))
    try:
        targets = _parse(value.lower())
    except ValueError as error:
        return SelectorReading((), (f"{SELECTOR}={value!r}: {error}. Write it as in level_zero:0,1.",), fatal=True)

    notes = []
    accepted = everything if targets and all(target.discard for target in targets) else []
    discarded: list[_Shown] = []
    ours = [target for target in targets if target.backend in ("*", "level_zero")]
    for target in ours:
        matched = target.match(tiles)
        (discarded if target.discard else accepted).extend(matched)
        if isinstance(target.device, int) and not matched:
            notes.append(f"{target.text!r} matches nothing, as numbers count the {len(tiles)} card(s) the mask left")
        elif isinstance(target.device, int) and target.text.strip().split(".")[0] != str(target.device):
            notes.append(f"{target.text!r} is read as {target.device}")
    kept = [(at, tile) for at, tile in dict.fromkeys(accepted) if not {(at, tile), (at, None)} & set(discarded)]
    shown = sorted(kept, key=lambda pair: (pair[0], -1 if pair[1] is None else pair[1]))
    if shown != kept:
        notes.append("runtimes differ on whether the written order counts, so write the numbers in ascending order")
    if tiles and not shown and not notes:
        notes.append("it leaves no Level Zero GPU, and torch uses no other kind")
    return SelectorReading(
        tuple(shown),
        (f"{SELECTOR}={value!r}: {'; '.join(dict.fromkeys(notes))}.",) if notes else (),
        numbered=any(isinstance(target.device, int) or target.tile is not None for target in ours),
    )


@dataclass(frozen=True)
class _Target:
    text: str
    backend: str
    discard: bool
    device: int | str
    tile: int | str | None

    def match(self, tiles: Sequence[int]) -> list[_Shown]:
        positions = [at for at in range(len(tiles)) if self.device in (at, "*", "gpu")]
        if self.tile is None:
            return [(at, None) for at in positions]
        return [(at, t) for at in positions if tiles[at] > 1 for t in range(tiles[at]) if self.tile in (t, "*")]


def _parse(value: str) -> list[_Target]:
    targets: list[_Target] = []
    for term in filter(None, value.split(";")):
        backend, *rest = term.split(":")
        if len(rest) > 1:
            raise ValueError(f"{term!r} has too many colons")
        if not rest or not rest[0]:
            raise ValueError(f"{term!r} is not of the form backend:devices")
        discard, backend = backend.startswith("!"), backend.removeprefix("!")
        if backend not in _BACKENDS:
            raise ValueError(f"{backend!r} is not a backend")
        if targets and targets[-1].discard and not discard:
            raise ValueError("terms that start with ! must come last")
        for text in filter(None, rest[0].split(",")):
            top, *below = text.split(".")
            device = top if top in ("*", *_TYPES) else _stoi(top)
            parts = ["*" if part.startswith("*") else _stoi(part) for part in below]
            if len(parts) > 2 or (parts and (device in _TYPES or (device == "*" and parts[0] != "*"))):
                raise ValueError(f"{text!r} does not name a sub-device")
            targets.append(_Target(text, backend, discard, device, parts[0] if parts else None))
    return targets


def _stoi(text: str) -> int:
    match = _STOI.match(text)
    if not match or len(match[2]) > 10 or int(match[2]) >= 2**31:
        raise ValueError(f"{text!r} is not a device number")
    return int(match[1] + match[2])
