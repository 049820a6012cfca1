"""Sends versions of one image: chooses dense or delta, encodes, verifies and repairs."""

import logging
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

import torch

from crosscard.errors import ChecksumError, PeerLostError, ProtocolError
from crosscard.sync.codec import make_encoder
from crosscard.sync.codec.interface import MAX_SHARE, Job, Tally
from crosscard.sync.format.checksum import Totals
from crosscard.sync.format.coding import Coding
from crosscard.sync.format.finite import not_finite
from crosscard.sync.format.image import Image
from crosscard.sync.format.manifest import some
from crosscard.sync.messages import Holding, Sums
from crosscard.sync.report import Report, Verified
from crosscard.sync.sender.audit import Audit
from crosscard.sync.sender.codes import Codes
from crosscard.sync.sender.history import Comparison, History, Sent
from crosscard.sync.sender.outlet import Outlet
from crosscard.sync.sender.peer import Peer, lacking, replica_of
from crosscard.sync.sender.rollout import Rollout
from crosscard.sync.sender.source import Source, indexed

Delta = bool | Literal["auto"]

log = logging.getLogger("crosscard")


class Captured(NamedTuple):
    """A version whose weights have been read."""

    source: Source
    job: Job
    dense_reason: str | None
    tally: Tally
    expected: Totals
    behind: list[Peer]
    """The receivers that are to catch up afterwards."""
    stages: dict[str, float]
    encoded_at: float
    sent: Sent
    compared_words: int


class Publisher:
    """The sender's half of each version, from `Begin` to the verdict. It lasts as long as the image does."""

    def __init__(self, image: Image, outlet: Outlet, delta: Delta, checksum: bool, codings: tuple[Coding, ...]) -> None:
        self.codings, self.codes = codings, Codes(codings, outlet) if codings else None
        self.image, self._outlet, self._delta, self._checksum = image, outlet, delta, checksum
        self._encoder = make_encoder(image, outlet.device)
        self._history = History(image, outlet.device, forced=delta is True, timeout=outlet.timeout)
        self._absent: Collection[int] = ()
        self.last: Captured | None = None
        """The last version, while all of it could be sent again."""
        self._audit: Audit | None = None
        self._audited: list[tuple[Peer, Holding | None]] = []

    def capture(
        self,
        source: Source,
        entries: Iterator[tuple[int, torch.Tensor]],
        peers: Sequence[Peer],
        rollout: Rollout | None,
        seen_a_step: bool,
    ) -> Captured:
        """Encode a version. On return nothing reads the weights any more, short of a repair."""
        started, self.last = time.perf_counter(), None
        # Only the checksum can promise that a recomputed tensor is what was sent. Every rank must gather each tensor.
        self._history.expect(source.derived if self._checksum and not source.sharded else None, self._loaded(peers))
        behind = self._behind(peers) if rollout else []
        peers = [peer for peer in peers if peer not in behind]
        job, comparison, dense_reason = self._plan(peers, seen_a_step)
        # A server generates nothing useful from weights that are not finite.
        job = job._replace(finite=rollout is not None, lean=source.derived is not None)
        if not job.compare:  # there is no delta to spare the others
            peers, behind = [*peers, *behind], []
        self._outlet.begin(peers, self._checksum, rollout)
        tally = self._encode(source, entries, job, comparison)
        sent = self._history.close()
        if spoilt := [name for name in tally.not_finite if rollout and name not in rollout.buffers]:
            raise not_finite(spoilt)
        if self.codes and any(peer.coding in self.codes.unknown for peer in behind):
            raise PeerLostError("The only server that could quantise this version was lost. Sync again.")
        encoded = time.perf_counter()
        stages = {"gather": source.seconds, "encode": encoded - started - source.seconds - self._outlet.seconds["wait"]}
        if sent.recipes:  # their terms are being copied
            self._outlet.wait(self._outlet.device.record_event())
        expected, compared = self._encoder.totals(self._outlet), self.image.words - comparison.whole_bytes // 2
        return Captured(source, job, dense_reason, tally, expected, behind, stages, encoded, sent, compared)

    def verify(self, version: int, captured: Captured) -> Report:
        """Have the receivers write the rest, and return once their checksums agree."""
        source, job, tally, outlet = captured.source, captured.job, captured.tally, self._outlet
        outlet.end()
        self._history.snapshot.review()  # while the receivers finish
        sums = outlet.sums()
        theirs = {name: max((each.stages.get(name, 0.0) for each in sums), default=0.0) for name in ("upload", "apply")}
        stages = captured.stages | outlet.seconds | theirs
        # The baseline is stale for a tied name that the last stream left out.
        stale = set(filter(captured.sent.holds, set(self._absent) - source.absent)) if job.compare else set()
        wrong = self._failures(sums, captured.expected) - source.absent - stale
        if wrong or stale:
            self._repair(wrong, stale, captured)
        self._absent = source.absent
        if self._history.is_whole and not (self.codes and self.codes.unknown):
            self.last = captured._replace(source=source.passed(), behind=[])
        pausing = 0.0 if outlet.unstaged_reason else stages.get("pause", 0.0)  # or it passed while encoding
        compared = captured.compared_words if job.compare else None
        cheaper = "so much changed that dense frames were cheaper" if compared and not tally.deltas else None
        return Report(
            version=version,
            mode="delta" if tally.deltas else "dense",
            wire_bytes=max((peer.channel.traffic for peer in outlet.peers), default=0),
            seconds=0.0,
            dense_bytes=self.image.nbytes,
            changed=None if compared is None else tally.changes / max(compared, 1),
            dense_reason=cheaper or captured.dense_reason,
            verified=self._verified(outlet.peers),
            repaired=self._names(wrong),
            stages=stages | {"verify": time.perf_counter() - captured.encoded_at - pausing},
            paths=tuple(peer.path for peer in (*outlet.peers, *captured.behind)),
            staged="pause" in stages and outlet.unstaged_reason is None,
            unstaged_reason=outlet.unstaged_reason,
            fallback={
                name: why for peer in outlet.peers if peer.holding for name, why in peer.holding.fallback.items()
            },
            reloaded=tuple(dict.fromkeys(name for each in sums for name in each.reloaded)),
        )

    def catch_up(self, captured: Captured, rollout: Rollout | None) -> Verified:
        """Send the version whole, from the baseline, to the receivers that lacked the last one."""
        indices = [index for index in range(len(self.image.entries)) if index not in self._absent]
        self._outlet.begin(captured.behind, self._checksum, rollout)
        entries = ((index, captured.sent.tensor(index)) for index in indices)
        self._encoder.encode(entries, self._outlet, Job(checksum=self._checksum, repair=True, lean=captured.job.lean))
        self._outlet.end()
        if wrong := self._failures(self._outlet.sums(), captured.expected) - set(self._absent):
            self._repair(wrong, set(), captured)
        return self._verified(self._outlet.peers)

    def _encode(
        self, source: Source, entries: Iterator[tuple[int, torch.Tensor]], job: Job, comparison: Comparison
    ) -> Tally:
        encoder, outlet, recomputed = self._encoder, self._outlet, comparison.recomputed
        job = job._replace(compare=comparison.snapshot)
        if not (tensors := source.resident):
            return encoder.encode(entries, outlet, job)
        if source.derived is None:
            places: object = source.survey
            if self.codes:
                tensors, places = self.codes.added_to_held(tensors, places)
            return encoder.encode_resident(tensors, places, outlet, job)
        known = {*recomputed.recipes, *recomputed.unchanged} if recomputed else ()
        wanted = set(range(len(self.image.entries))).difference(known)
        others = {self.image.entries[index].name for index in wanted}
        tally = Tally()
        if others:
            others.update(self.codes.coder.sources if self.codes else ())
            named = ((name, tensors[name]) for name in tensors if name in others)
            entries = indexed(self.codes.added_to(named) if self.codes else named, self.image, wanted)
            tally = encoder.encode(entries, outlet, job._replace(repair=recomputed is not None))
        return tally + encoder.encode_recomputed(recomputed, outlet, job) if recomputed else tally

    def _loaded(self, peers: Sequence[Peer]) -> set[frozenset[int]]:
        """What the receivers cannot patch. One that has yet to say is taken to be like those before it."""
        loaded = {frozenset(each) for peer in peers if peer.holding for each in peer.holding.whole}
        return loaded if all(peer.holding for peer in peers) else loaded.union(self._history.loaded)

    def _behind(self, peers: Sequence[Peer]) -> list[Peer]:
        """The replicas that would cost the others their delta."""
        behind = lacking(peers)
        # Only a receiver that takes part can be asked for tables.
        codings = {None, *(peer.coding for peer in peers if peer not in behind)}
        spared = len(behind) < len(peers) and all(peer.coding in codings for peer in behind)
        return behind if self._history.is_whole and spared else []

    def _plan(self, peers: Sequence[Peer], seen_a_step: bool) -> tuple[Job, Comparison, str | None]:
        speed = min((peer.speed for peer in peers if not peer.transport.shares_ring), default=None)
        history, comparison = self._history, Comparison()
        reason = next((peer.holding.dense_reason for peer in peers if peer.holding and peer.holding.dense_reason), None)
        if self._delta is False:
            reason = "delta=False"
        reason = reason or self._encoder.objection(speed, forced=self._delta is True, filled=history.exists)
        if reason:
            history.drop()
        elif isinstance(found := history.open(seen_a_step), str):
            reason = found
        elif not all(peer.current for peer in peers):
            reason = "a receiver's version is unknown"
        else:
            comparison = found
        # XOR needs the old values to be right, which only the checksum can promise, and each written only once.
        once = not any(peer.holding and peer.holding.aliased for peer in peers)
        packed = any(peer.slow for peer in peers)
        xor = self._checksum and once and packed
        weigh = reason is None and self._delta is not True
        if self._outlet.device.is_card:  # from a card, the ring too lies across a link
            speed = min(peer.speed for peer in peers)
        limit = self._encoder.break_even(speed) if weigh else MAX_SHARE
        job = Job(history.snapshot.baseline, reason is None, xor, self._checksum, limit, packed)
        return job, comparison, reason or comparison.whole_reason

    def _failures(self, sums: Sequence[Sums], expected: Totals) -> set[int]:
        if not (peers := self._outlet.peers):
            return set()
        held = [(peer, peer.holding) for peer in peers]
        if self._audit is None or self._audited != held:
            holdings = [(replica_of(peer), peer.holding) for peer in peers if peer.holding]
            if len(holdings) != len(peers):
                raise ProtocolError("A receiver sent checksums without saying what it holds.")
            self._audit, self._audited = Audit(self.image, holdings), held
        return self._audit.failures(expected, [each.totals for each in sums]) if self._checksum else set()

    def _repair(self, wrong: set[int], stale: set[int], captured: Captured) -> None:
        indices, source, expected = sorted(wrong | stale), captured.source, captured.expected
        coded = self.codes and not self.codes.coder.entries.isdisjoint(self._names(indices))
        if resident := None if coded else source.resident:
            tensors = (resident[self.image.entries[index].name] for index in indices)
        elif all(map(captured.sent.holds, indices)):
            tensors = (captured.sent.tensor(index) for index in indices)
        else:
            raise self._failed(wrong, "and the stream that held them has passed. Send the version again")
        if any(not each.isdisjoint(indices) for each in self._loaded(self._outlet.peers)):
            raise self._failed(wrong, "on their way to a receiver's own loader. Send the version again")
        baseline = captured.job.baseline if resident else None
        job = Job(baseline, checksum=self._checksum, repair=True, lean=captured.job.lean)
        self._encoder.encode(zip(indices, tensors, strict=True), self._outlet, job)
        # A copy from the baseline must still match the sum of what the stream gave.
        renewed = indices if resident else sorted(stale)
        expected[renewed] = self._encoder.totals(self._outlet)[renewed]
        self._outlet.end()
        if still := self._failures(self._outlet.sums(), expected) - source.absent:
            raise self._failed(
                still,
                "even when sent again. Check that the receiver does not tie tensors that differ on the sender, "
                "and that nothing writes to either side during a sync; then run `crosscard doctor`",
            )
        if wrong:
            log.warning("%s failed the checksum, and had to be sent again.", some(self._names(wrong)))

    def _failed(self, indices: Collection[int], how: str) -> ChecksumError:
        return ChecksumError(f"{some(self._names(indices))} failed the checksum, {how}.")

    def _names(self, indices: Collection[int]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.image.entries[index].name for index in sorted(indices)))

    def _verified(self, peers: Sequence[Peer]) -> Verified:
        if not self._checksum:
            return "nothing"
        return "weights" if all(peer.holding and peer.holding.verified == "weights" for peer in peers) else "transfer"
