"""Names the causes of the failures in a log."""

from collections.abc import Iterable, Mapping

import msgspec

from crosscard.explain.failure import FirstFailure, Unexplained
from crosscard.explain.findings import Finding
from crosscard.explain.passages import passages
from crosscard.explain.sightings import Sightings
from crosscard.explain.verdict import findings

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
    sightings: dict[str, Sightings] = {}
    weight, unexplained = 0, None
    for name, lines in logs.items():
        label = f"{name}: " if len(logs) > 1 else ""
        sightings[label], failure = Sightings(), FirstFailure()
        for passage in passages(lines):
            sightings[label].read(passage)
            failure.read(passage, sightings[label].last("work"))
        if failure.found and failure.weight > weight:
            weight, unexplained = (
                failure.weight,
                msgspec.structs.replace(failure.found, error=label + failure.found.error),
            )
    found = findings(sightings)
    return Explanation(found, None if found else unexplained)
