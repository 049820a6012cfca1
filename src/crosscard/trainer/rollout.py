"""One version's way into the servers: all are asked to commit at once, when the version is staged."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from crosscard.errors import CrosscardError
from crosscard.policy.adapter import WHOLE_ADAPTER
from crosscard.protocol import Answer, Commit
from crosscard.sync.report import Report
from crosscard.trainer.member import Member


class ServerRollout:
    """The `Rollout` of `members`. `spares` says whether the version can go on without one that has failed."""

    def __init__(
        self,
        members: Sequence[Member[Any]],
        call: Commit,
        spares: Callable[[Member[Any], CrosscardError], bool],
        buffers: Collection[str],
    ) -> None:
        self._members: dict[Hashable, Member[Any]] = {member.replica: member for member in members}
        self.call, self._spares, self.buffers = call, spares, buffers
        self._asked: list[Hashable] = []
        self._failed: dict[Hashable, CrosscardError] = {}
        self.left_out: dict[Member[Any], CrosscardError] = {}

    def url_of(self, replica: Hashable) -> str | None:
        member = self._members[replica]
        return None if member in self.left_out else member.url

    def commit(self, replicas: Collection[Hashable]) -> None:
        for replica in replicas:
            self._asked.append(replica)
            try:
                self._members[replica].begin(self.call)
            except CrosscardError as error:
                self._failed[replica] = error

    def failures(self) -> Mapping[Hashable, CrosscardError]:
        for replica in self._asked:
            if replica not in self._failed and self._members[replica] not in self.left_out:
                try:
                    self._members[replica].poll()
                except CrosscardError as error:
                    self._failed[replica] = error
        return {name: error for name, error in self._failed.items() if self._members[name] not in self.left_out}

    def leave_out(self, replica: Hashable, error: CrosscardError) -> bool:
        if (member := self._members.get(replica)) is None:  # it was dropped before this version
            return True
        if member not in self.left_out and self._spares(member, error):
            self.left_out[member] = error
        return member in self.left_out

    def results(self) -> list[Answer]:
        """Wait for each server that holds the version to say that it runs again."""
        answers = []
        for replica in self._asked:
            try:
                if replica in self._failed:
                    raise self._failed[replica]
                if (member := self._members[replica]) not in self.left_out:
                    answers.append(member.finish("resume, as its workers have finished"))
            except CrosscardError as error:
                if not self.leave_out(replica, error):
                    raise
        return answers


def with_pause(report: Report, answers: Sequence[Answer], adapter: bool, connecting: float, resuming: float) -> Report:
    """`report`, with what the servers said of their commit."""
    # A server that falls back by layer has said so itself.
    fallback = None if report.fallback else next(filter(None, (each.status.fallback for each in answers)), None)
    fallback = WHOLE_ADAPTER if adapter else fallback
    draining = max((each.drain_seconds for each in answers), default=0.0)
    # The sender's own `pause` runs from asking for the commit until the workers are ready to write.
    stages = {
        "connect": connecting + report.stages["connect"],
        "pause": draining,
        "http": max(0.0, report.stages["pause"] - draining) + resuming,
    }
    return replace(
        report,
        stages=report.stages | stages,
        pause_seconds=max((each.pause_seconds for each in answers if each.pause_seconds), default=None),
        dense_reason=fallback if fallback and report.mode == "dense" else report.dense_reason,
        fallback={"*": fallback} if fallback and not adapter else report.fallback,
    )
