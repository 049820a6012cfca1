"""Weighs the signs in a log against each other."""

import msgspec

from crosscard.explain.findings import Finding, finding
from crosscard.explain.sightings import Record, Seen
from crosscard.explain.signs import Clue

_EVIDENCE_LINES = 12
# Warnings whose harm is a hang, which shows as a log that stops.
_HANGS = ("ccl-ipc-exchange", "mask-hides-peer")
_LAST_WORDS = 400  # How much flat text a process may print between its last sign of waiting and a hang.
# Faults that bring on others come first, wherever they stand in the log. Within a rank, the earlier comes first.
RANKS = {
    "runtime-lib-clash": -2,
    "bad-selector": -2,
    "igpu-selected": -1,
    "host-ram-mirror": -1,
    "p2p-corruption": -1,
    "sync-same-device": -1,
    "mask-hides-peer": 1,
}
_MEMORY = {"false-oom", "true-oom", "single-alloc-limit", "host-ram-mirror"}
_GUESSES = {
    "false-oom": "The driver ran out of card memory before the log shows any work, and gave no figures. This is "
    "probably the false error that Intel drivers give when a process sees two cards.",
    "true-oom": "The driver ran out of card memory, and the log gives no figures to judge by. The card is probably "
    "full.",
}

Faults = dict[str, list[Seen]]


class Sightings(Record):
    """A record of a log, and the findings that follow from it."""

    def findings(self) -> list[Finding]:
        faults = self._faults()
        guess = self._guess_oom(faults)
        if guess:
            faults[guess] = self.all(Clue.BARE_OOM, Clue.XPU_OOM)
        self._drop_vague(faults)
        named = self.named()
        last_fault = max((seen.last for group in faults.values() for seen in group), default=-1)
        ids = [seen.meaning for seen in named if seen.warning and self._did_harm(seen, last_fault)]
        if not faults and not ids:
            ids = [seen.meaning for seen in named if seen.sign.aftermath and not seen.warning]
            # crosscard's own errors pass on those of the layers below.
            ids = [id for id in ids if id != "sync-failed"] or ids
        for id in ids:
            faults.setdefault(str(id), [seen for seen in named if seen.meaning == id])
        in_order = sorted(faults, key=lambda id: (RANKS.get(id, 0), _onset(faults[id])))
        return [_finding(id, faults[id], _GUESSES[id] if id == guess else None) for id in in_order]

    def is_certain(self) -> bool:
        """Whether the findings rest on an error, rather than on a warning or on what another fault leaves behind."""
        return bool(self._faults() or self._guess_oom({}))

    def _faults(self) -> Faults:
        named = self.named()
        ids = {seen.meaning for seen in named if not seen.warning and not seen.sign.aftermath}
        faults = {str(id): [seen for seen in named if seen.meaning == id] for id in ids}
        if (
            (pages := self.all(Clue.XE_HOST_PAGES))
            and (kills := self.all(Clue.HOST_OOM))
            and not self.all(Clue.ONE_CARD)
        ):
            faults["host-ram-mirror"] = pages + kills
        if zero := self.all(Clue.ZERO_FREE):
            doubtful = self.all(Clue.INTEL) and not self.all(Clue.FIXED_DRIVER)
            faults.setdefault("false-zero-free" if doubtful else "true-oom", []).extend(zero)
        # Battlemage takes allocations of any size, so there a large one fails as a small one would.
        if self.all(Clue.BATTLEMAGE) and self._may_be_false_oom():
            large = faults.get("single-alloc-limit", [])
            if large and all(seen.sign.meaning is Clue.XPU_OOM for seen in large):
                faults.setdefault("false-oom", []).extend(faults.pop("single-alloc-limit"))
        return faults

    def _may_be_false_oom(self) -> bool:
        return bool(self.all(Clue.SEVERAL_CARDS)) and not self.all(Clue.ONE_CARD, Clue.FIXED_DRIVER)

    def _guess_oom(self, faults: Faults) -> str | None:
        """What an out-of-memory error with no figures means, where nothing else in the log accounts for it."""
        errors = self.all(Clue.BARE_OOM, Clue.XPU_OOM)
        if not errors or faults.keys() & _MEMORY:
            return None
        failed = _onset(errors)
        if "device-lost" in faults and _onset(faults["device-lost"]) < failed:
            return None
        # The false error strikes at the first allocation, and only with two cards in view.
        if any(seen.first < failed for seen in self.all(Clue.WORK, Clue.LOADED, Clue.ONE_CARD)):
            return "true-oom"
        # torch's message had figures. If they were lost, they may have shown a full card. A model may not fit.
        return "false-oom" if self._may_be_false_oom() and not self.all(Clue.XPU_OOM, Clue.LOADING) else None

    def _drop_vague(self, faults: Faults) -> None:
        """The runtime reports a lack of resources after a card is lost, and beside errors that say more."""
        if vague := faults.get("out-of-resources"):
            lost_first = "device-lost" in faults and _onset(faults["device-lost"]) < _onset(vague)
            if lost_first or faults.keys() & _MEMORY:
                del faults["out-of-resources"]

    def _did_harm(self, warning: Seen, last_fault: int) -> bool:
        def followed_by(*clues: Clue) -> bool:
            return self.last(*clues) > warning.last

        if followed_by(Clue.WORK, Clue.BARE_OOM, Clue.XPU_OOM) or last_fault > warning.last:
            return False
        if warning.meaning == "no-device":
            return not followed_by(Clue.SCRIPT_ERROR)
        if warning.meaning not in _HANGS:
            return not followed_by(Clue.PROGRESS, Clue.SCRIPT_ERROR, Clue.ERROR)
        # A wait that ran out is a hang, unless the run had already failed in another way.
        errors = [seen.first for seen in self.all(Clue.SCRIPT_ERROR, Clue.ERROR) if seen.first > warning.last]
        if stalls := [max(seen.first, warning.last) for seen in self.all(Clue.STALL) if seen.last > warning.last]:
            return min(stalls) < min(errors, default=self.end) + _LAST_WORDS // 2
        if followed_by(Clue.PROGRESS, Clue.SCRIPT_ERROR, Clue.ERROR):
            return False
        return self.end - max(warning.last, self.last(Clue.IDLE)) < _LAST_WORDS


def _finding(id: str, group: list[Seen], cause: str | None) -> Finding:
    in_order = sorted(group, key=lambda seen: seen.first)
    evidence = list(dict.fromkeys(line for seen in in_order for line in seen.lines))[:_EVIDENCE_LINES]
    advised = next((seen.sign for seen in group if seen.sign.remedy or seen.sign.cause), None)
    found = finding(id, *evidence, remedy=advised.remedy if advised else None)
    return msgspec.structs.replace(found, cause=cause or (advised and advised.cause) or found.cause)


def _onset(group: list[Seen]) -> int:
    """Where a fault first struck: its first error, or failing that its first warning."""
    return min((seen.warning, seen.first) for seen in group)[1]
