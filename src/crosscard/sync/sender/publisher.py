"""Sends versions of one image: chooses dense or delta, encodes, verifies and repairs."""

import logging
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Literal

import torch

from crosscard.errors import ChecksumError, ProtocolError
from crosscard.sync.codec import make_encoder
from crosscard.sync.codec.baseline import Baseline
from crosscard.sync.codec.interface import MAX_SHARE, Job
from crosscard.sync.control.messages import Holding, Sums
from crosscard.sync.format.checksum import Totals
from crosscard.sync.format.image import Image
from crosscard.sync.format.manifest import some
from crosscard.sync.report import Report, Verified
from crosscard.sync.sender.audit import Audit
from crosscard.sync.sender.outlet import Outlet
from crosscard.sync.sender.peer import Peer, replica_of
from crosscard.sync.sender.snapshot import SnapshotPolicy
from crosscard.sync.sender.source import Source

Delta = bool | Literal["auto"]

log = logging.getLogger("crosscard")


class Publisher:
    """The sender's half of each version, from `Begin` to the verdict. It lasts as long as the image does."""

    def __init__(self, image: Image, outlet: Outlet, delta: Delta, checksum: bool) -> None:
        self.image, self._outlet, self._delta, self._checksum = image, outlet, delta, checksum
        self._encoder = make_encoder(image, outlet.device)
        self._snapshot = SnapshotPolicy(image.padded, outlet.device, forced=delta is True)
        self._absent: Collection[int] = ()
        self._audit: Audit | None = None
        self._audited: list[tuple[Peer, Holding | None]] = []

    def publish(
        self, version: int, source: Source, entries: Iterator[tuple[int, torch.Tensor]], peers: Sequence[Peer]
    ) -> Report:
        started = time.perf_counter()
        self._outlet.begin(peers, self._checksum)
        job, dense_reason = self._plan(peers, seen_a_step=version > 1)
        if source.resident:
            tally = self._encoder.encode_resident(source.resident, source.survey, self._outlet, job)
        else:
            tally = self._encoder.encode(entries, self._outlet, job)
        encoded = time.perf_counter()
        waited = self._outlet.seconds["wait"]
        self._outlet.end()
        expected = self._encoder.totals(self._outlet)
        self._snapshot.review()  # while the receivers finish
        sums = self._outlet.sums()
        stages = {
            "gather": source.seconds,
            "encode": encoded - started - source.seconds - waited,
            **self._outlet.seconds,
            **{stage: max(each.stages.get(stage, 0.0) for each in sums) for stage in ("upload", "apply")},
        }
        # The baseline is stale for a tied name that the last stream left out.
        stale = set(self._absent) - source.absent if job.compare else set()
        wrong = self._failures(peers, sums, expected) - source.absent - stale
        if wrong or stale:
            self._repair(wrong, stale, source, job.baseline, expected, peers)
        self._absent = source.absent
        if job.compare and not tally.deltas:
            dense_reason = "so much changed that dense frames were cheaper"
        return Report(
            version=version,
            mode="delta" if tally.deltas else "dense",
            wire_bytes=0,
            seconds=0.0,
            dense_bytes=self.image.nbytes,
            changed=tally.changes / max(self.image.words, 1) if job.compare else None,
            dense_reason=dense_reason,
            verified=self._verified(peers),
            repaired=self._names(wrong),
            stages={**stages, "verify": time.perf_counter() - encoded},
            paths=tuple(peer.path for peer in peers),
        )

    def _plan(self, peers: Sequence[Peer], seen_a_step: bool) -> tuple[Job, str | None]:
        speed = min((peer.speed for peer in peers if not peer.transport.shares_ring), default=None)
        filled = self._snapshot.baseline is not None
        reason = next((peer.holding.dense_reason for peer in peers if peer.holding and peer.holding.dense_reason), None)
        if self._delta is False:
            reason = "delta=False"
        reason = reason or self._encoder.objection(speed, forced=self._delta is True, filled=filled)
        if reason:
            self._snapshot.drop()
        elif not filled:
            first = "this sync fills the snapshot" if seen_a_step else "the first sync is dense"
            reason = self._snapshot.take(seen_a_step) or first
        elif not all(peer.current for peer in peers):
            reason = "a receiver's version is unknown"
        # XOR needs the old values to be right, which only the checksum can promise, and each written only once.
        once = not any(peer.holding and peer.holding.aliased for peer in peers)
        packed = any(peer.slow for peer in peers)
        xor = self._checksum and once and packed
        weigh = reason is None and self._delta is not True
        limit = self._encoder.break_even(speed) if weigh else MAX_SHARE
        return Job(self._snapshot.baseline, reason is None, xor, self._checksum, limit, packed), reason

    def _failures(self, peers: Sequence[Peer], sums: Sequence[Sums], expected: Totals) -> set[int]:
        held = [(peer, peer.holding) for peer in peers]
        if self._audit is None or self._audited != held:
            holdings = [(replica_of(peer), peer.holding) for peer in peers if peer.holding]
            if len(holdings) != len(peers):
                raise ProtocolError("A receiver sent checksums without saying what it holds.")
            self._audit, self._audited = Audit(self.image, holdings), held
        return self._audit.failures(expected, [each.totals for each in sums]) if self._checksum else set()

    def _repair(
        self,
        wrong: set[int],
        stale: set[int],
        source: Source,
        baseline: Baseline | None,
        expected: Totals,
        peers: Sequence[Peer],
    ) -> None:
        indices = sorted(wrong | stale)
        if source.resident:
            tensors = [source.resident[self.image.entries[index].name] for index in indices]
        elif baseline is not None:
            tensors = [baseline.entry(self.image, index) for index in indices]
        else:
            raise self._failed(wrong, "and the stream that held them has passed. Send the version again")
        if self._verified(peers) == "transfer":
            raise self._failed(wrong, "on their way to a receiver's own loader. Send the version again")
        job = Job(baseline if source.resident else None, checksum=self._checksum, repair=True)
        self._encoder.encode(zip(indices, tensors, strict=True), self._outlet, job)
        # A copy from the baseline must still match the sum of what the stream gave.
        renewed = indices if source.resident else sorted(stale)
        expected[renewed] = self._encoder.totals(self._outlet)[renewed]
        self._outlet.end()
        if still := self._failures(peers, self._outlet.sums(), expected) - source.absent:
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
