"""Weighs the signs in the logs of a run against each other."""

from collections.abc import Mapping

from crosscard.explain.catalogue import CATALOGUE
from crosscard.explain.findings import Finding
from crosscard.explain.sightings import Seen, Sightings

# The first of these that the logs show is the answer. All later ones may follow from it.
_TIERS = (("cause", "general"), ("warning", "hang"), ("symptom",), ("relayed",))
_ERRORS = ("error", "script-error")
_WENT_ON = ("work", "progress", *_ERRORS)
_EVIDENCE_LINES = 12
_LAST_WORDS = 400  # How much flat text a process may print between its last sign of waiting and a hang.


def findings(logs: Mapping[str, Sightings]) -> list[Finding]:
    """The findings, root cause first. A log's key starts each line of evidence from it."""
    shown = [(label, seen) for label, log in logs.items() for seen in log.of(*CATALOGUE) if _applies(seen, log)]
    counted = [seen for label, seen in shown if _did_harm(seen, label, logs)]
    tier = next(filter(None, ([seen for seen in counted if seen.sign.rank in ranks] for ranks in _TIERS)), [])
    ids = dict.fromkeys(seen.meaning for seen in sorted(tier, key=lambda seen: (seen.sign.rank != "cause", seen.first)))
    effects = {effect for id in ids for effect in CATALOGUE[id].explains}
    return [_finding(id, shown, tier) for id in ids if id not in effects]


def _applies(seen: Seen, log: Sightings) -> bool:
    return all(map(log.of, seen.sign.needs)) and not log.of(*seen.sign.unless)


def _did_harm(seen: Seen, label: str, logs: Mapping[str, Sightings]) -> bool:
    log = logs[label]
    if seen.sign.rank == "hang":
        # When one process fails, the others' logs stop at whatever they last warned of.
        return _hung(seen, log) and not any(other.of(*_ERRORS) for other in logs.values() if other is not log)
    return log.last(*seen.sign.until or (_WENT_ON if seen.sign.rank == "warning" else ())) < seen.last


def _hung(warning: Seen, log: Sightings) -> bool:
    if log.last("work") > warning.last:
        return False
    # A wait that ran out is a hang, unless the run had already failed in another way.
    if stalls := [max(seen.first, warning.last) for seen in log.of("stall") if seen.last > warning.last]:
        errors = [seen.first for seen in log.of(*_ERRORS) if seen.first > warning.last]
        return min(stalls) < min(errors, default=log.end) + _LAST_WORDS // 2
    went_on = log.last(*_WENT_ON) > warning.last
    return not went_on and log.end - max(warning.last, log.last("idle")) < _LAST_WORDS


def _finding(id: str, shown: list[tuple[str, Seen]], tier: list[Seen]) -> Finding:
    entry = CATALOGUE[id]
    related = [(label, seen) for label, seen in shown if seen.meaning in (id, *entry.explains)]
    related.sort(key=lambda each: (each[1].meaning != id, each[1].first))
    evidence = tuple(dict.fromkeys(label + line for label, seen in related for line in seen.lines))[:_EVIDENCE_LINES]
    # A warning beside an error often gives its reason. A symptom beside one says nothing more.
    signs = [seen.sign for _, seen in shown if seen.meaning == id and (seen in tier or seen.sign.rank == "warning")]
    advice = next((sign for sign in signs if sign.cause or sign.remedy), entry)
    return Finding(id, advice.cause or entry.cause, advice.remedy or entry.remedy, evidence)
