"""Names the causes of the failures in a log."""

from collections.abc import Iterable, Mapping

import msgspec

from crosscard.explain.findings import Finding
from crosscard.explain.layers import FirstError, Unexplained
from crosscard.explain.passages import passages
from crosscard.explain.signs import Clue
from crosscard.explain.verdict import RANKS, Sightings

__all__ = ["Explanation", "Unexplained", "explain_lines", "explain_logs"]


class Explanation(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a log shows, as `explain --json` prints it."""

    findings: list[Finding]
    unexplained: Unexplained | None = None
    """Set where there is an error and no finding."""


def explain_lines(lines: Iterable[str]) -> list[Finding]:
    """The findings in a log, root cause first. An item may hold several lines; memory does not grow with the log."""
    return explain_logs({"": lines}).findings


def explain_logs(logs: Mapping[str, Iterable[str]]) -> Explanation:
    """Explain the logs of one run, by name. Each is read apart, as work in one says nothing of a hang in another."""
    read = {f"{name}: " if len(logs) > 1 else "": _read(lines) for name, lines in logs.items()}
    # When one process fails, the others' logs stop at whatever they last warned of.
    certain = any(sightings.is_certain() for sightings, _ in read.values())
    merged: dict[str, Finding] = {}
    for label, (sightings, _) in read.items():
        for found in sightings.findings() if sightings.is_certain() or not certain else ():
            first = merged.get(found.id, msgspec.structs.replace(found, evidence=()))
            evidence = (*first.evidence, *(label + line for line in found.evidence))
            merged[found.id] = msgspec.structs.replace(first, evidence=evidence)
    if merged:
        return Explanation(sorted(merged.values(), key=lambda found: RANKS.get(found.id, 0)))
    label, (_, error) = max(read.items(), key=lambda item: item[1][1].weight, default=("", (None, FirstError())))
    return Explanation([], error.found and msgspec.structs.replace(error.found, error=label + error.found.error))


def _read(lines: Iterable[str]) -> tuple[Sightings, FirstError]:
    sightings, error = Sightings(), FirstError()
    for passage in passages(lines):
        sightings.read(passage)
        error.read(passage, sightings.last(Clue.WORK))
    return sightings, error
