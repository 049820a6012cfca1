"""Weighs the signs in a log against each other."""

from dataclasses import dataclass

import msgspec

from crosscard.doctor.explain import memory
from crosscard.doctor.explain.passages import Passage
from crosscard.doctor.explain.signs import SIGNS, Clue, Sign
from crosscard.doctor.findings import Finding, finding

_EVIDENCE_LINES = 12
# Warnings whose harm is a hang, which shows as a log that stops.
_HANGS = ("ccl-ipc-exchange", "mask-hides-peer")
# Faults that bring on others come first, wherever they stand in the log. Within a rank, the earlier comes first.
_RANKS = {
    "runtime-lib-clash": -2,
    "bad-selector": -2,
    "igpu-selected": -1,
    "host-ram-mirror": -1,
    "p2p-corruption": -1,
    "sync-same-device": -1,
    "mask-hides-peer": 1,
}
_GUESSES = {
    "false-oom": "The driver ran out of card memory before the log shows any work, and gave no figures. This is "
    "probably the false error that Intel drivers give when a process sees two cards.",
    "true-oom": "The driver ran out of card memory and gave no figures. The card is probably full.",
}


@dataclass
class _Seen:
    sign: Sign
    meaning: str | Clue
    first: int
    last: int
    lines: tuple[str, ...]


class Sightings:
    """Where each sign was first and last seen. That is all a verdict needs, so the size of the log does not matter."""

    def __init__(self) -> None:
        self._seen: dict[tuple[Sign, str | Clue], _Seen] = {}

    def read(self, passage: Passage) -> None:
        for sign in SIGNS:
            # A plain search skips text several times faster than a regular expression.
            start = passage.flat.find(sign.phrase)
            if start < 0:
                continue
            for match in sign.pattern.finditer(passage.flat, start):
                if match.start() >= passage.size:
                    break
                meaning = sign.meaning
                if meaning is Clue.XPU_OOM:
                    meaning = memory.judge(match[0]) or Clue.BARE_OOM
                position = passage.offset + match.start()
                if seen := self._seen.get((sign, meaning)):
                    seen.last = position
                else:
                    self._seen[sign, meaning] = _Seen(sign, meaning, position, position, passage.quote(*match.span()))

    def findings(self) -> list[Finding]:
        named = [seen for seen in self._seen.values() if isinstance(seen.meaning, str)]
        faults = {str(seen.meaning): self._all(seen.meaning) for seen in named if not seen.sign.warning}
        if (pages := self._all(Clue.XE_HOST_PAGES)) and (kills := self._all(Clue.HOST_OOM)):
            faults["host-ram-mirror"] = pages + kills
        guess = self._guess_oom(faults)
        if guess:
            faults[guess] = self._all(Clue.BARE_OOM)
        last_fault = max((seen.last for group in faults.values() for seen in group), default=-1)
        for seen in named:
            if seen.sign.warning and self._did_harm(seen, last_fault):
                faults.setdefault(str(seen.meaning), self._all(seen.meaning))

        found = []
        for id in sorted(faults, key=lambda id: (_RANKS.get(id, 0), _onset(faults[id]))):
            in_order = sorted(faults[id], key=lambda seen: seen.first)
            evidence = list(dict.fromkeys(line for seen in in_order for line in seen.lines))[:_EVIDENCE_LINES]
            remedy = next((seen.sign.remedy for seen in faults[id] if seen.sign.remedy), None)
            one = finding(id, *evidence, remedy=remedy)
            found.append(msgspec.structs.replace(one, cause=_GUESSES[id]) if id == guess else one)
        return found

    def _guess_oom(self, faults: dict[str, list[_Seen]]) -> str | None:
        """What an out-of-memory error with no figures means, where nothing else in the log accounts for it."""
        errors = self._all(Clue.BARE_OOM)
        if not errors or faults.keys() & {"false-oom", "true-oom", "single-alloc-limit", "host-ram-mirror"}:
            return None
        failed = _onset(errors)
        if "device-lost" in faults and _onset(faults["device-lost"]) < failed:
            return None
        # The false error strikes at the first allocation, and only with two cards in view.
        ruled_out = any(seen.first < failed for seen in self._all(Clue.WORK) + self._all(Clue.ONE_CARD))
        return "true-oom" if ruled_out else "false-oom"

    def _did_harm(self, warning: _Seen, last_fault: int) -> bool:
        def followed_by(clue: Clue) -> bool:
            return any(seen.last > warning.last for seen in self._all(clue))

        if followed_by(Clue.WORK) or last_fault > warning.last:
            return False
        return warning.meaning not in _HANGS or followed_by(Clue.STALL) or not followed_by(Clue.SCRIPT_ERROR)

    def _all(self, meaning: str | Clue) -> list[_Seen]:
        matching = (seen for seen in self._seen.values() if seen.meaning == meaning)
        return sorted(matching, key=lambda seen: SIGNS.index(seen.sign))


def _onset(group: list[_Seen]) -> int:
    """Where a fault first struck: its first error, or failing that its first warning."""
    return min((seen.sign.warning, seen.first) for seen in group)[1]
