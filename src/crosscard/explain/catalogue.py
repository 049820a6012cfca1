"""Every finding, from catalogue.yaml. Ids are public and never change."""

import msgspec

from crosscard.explain.signs import Rank, Sign, load


class Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What is said of a finding wherever it appears, and how a log shows it."""

    cause: str
    remedy: str
    signs: tuple[Sign, ...] = ()
    explains: tuple[str, ...] = ()
    optional: bool = False
    raised: Rank = "cause"


CATALOGUE = load("catalogue.yaml", dict[str, Entry])
