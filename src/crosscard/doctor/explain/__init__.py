"""Names the causes of the failures in a log."""

from collections.abc import Iterable

from crosscard.doctor.explain.passages import passages
from crosscard.doctor.explain.verdict import Sightings
from crosscard.doctor.findings import Finding

__all__ = ["explain_lines"]


def explain_lines(lines: Iterable[str]) -> list[Finding]:
    """The findings in a log, root cause first. An item may hold several lines; memory does not grow with the log."""
    sightings = Sightings()
    for passage in passages(lines):
        sightings.read(passage)
    return sightings.findings()
