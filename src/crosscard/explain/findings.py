"""A named diagnosis, as `doctor`, `explain` and `run` report it."""

import msgspec

from crosscard.explain.catalogue import CATALOGUE


class Finding(msgspec.Struct, frozen=True):
    """A fault from the catalogue, with what showed it."""

    id: str
    cause: str
    remedy: str
    evidence: tuple[str, ...] = ()
    """Text from logs and drivers. Escape it before showing it."""


def finding(id: str, *evidence: str, remedy: str | None = None) -> Finding:
    """The catalogue's finding `id`. Pass `remedy` where the evidence allows a more exact one."""
    entry = CATALOGUE[id]
    return Finding(id, entry.cause, remedy or entry.remedy, evidence)
