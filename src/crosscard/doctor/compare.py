"""What differs between two saved examinations, such as those of a working and a broken image."""

import json
from collections.abc import Iterator
from pathlib import Path

import msgspec

from crosscard.doctor.results import FORMAT, Examination
from crosscard.errors import UsageError

_MOST_BYTES = 16 << 20


class Difference(msgspec.Struct, frozen=True):
    """`a` or `b` is None where that side lacks the item."""

    section: str
    name: str
    a: str | None
    b: str | None


def load(path: Path) -> Examination:
    advice = "Write one with `crosscard doctor --json > FILE`; in Docker, without -t, which mixes progress into it."
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ValueError(f"it is over {_MOST_BYTES >> 20} MiB")
        fields = json.loads(data)
        if isinstance(fields, dict) and fields.get("format", FORMAT) != FORMAT:
            raise ValueError(f"its format is {fields['format']!r}, and this crosscard reads {FORMAT}")
        return msgspec.convert(fields, Examination)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. {advice}") from error
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UsageError(f"{path} is not the doctor's JSON: {error}. {advice}") from error


def compare(a: Examination, b: Examination) -> list[Difference]:
    left, right = dict(_facts(a)), dict(_facts(b))
    sections = ("finding", "version", "variable", "card", "probe")
    keys = sorted(left | right, key=lambda key: sections.index(key[0]))
    return [Difference(*key, left.get(key), right.get(key)) for key in keys if left.get(key) != right.get(key)]


def _facts(examination: Examination) -> Iterator[tuple[tuple[str, str], str]]:
    yield from ((("finding", found.id), "found") for found in examination.findings)
    yield from ((("version", name), value) for name, value in examination.versions.items())
    yield from ((("variable", name), value) for name, value in examination.env.items())
    for card in examination.cards:
        name = f"{card.device} card {card.card}" + ("" if card.tile is None else f" tile {card.tile}")
        for field in ("name", "pci", "index", "memory_bytes", "pcie_generation", "pcie_lanes"):
            if (value := getattr(card, field)) is not None:
                yield ("card", f"{name} {field}"), str(value)
    # Remedies are tried on the broken side only, so they would all show up as differences.
    yield from ((("probe", probe.title), probe.status) for probe in examination.probes if not probe.setting)
