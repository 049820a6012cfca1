"""One version's way into the servers: all are asked to commit at once, when the version is staged."""

import time
from collections.abc import Collection, Hashable, Mapping
from concurrent.futures import Future, wait
from functools import partial

from crosscard.errors import CrosscardError, DeadlineError, PeerLostError
from crosscard.link.waiting import GRACE
from crosscard.protocol import MAX_TIMEOUT, Cue, PauseMode, ServerControl
from crosscard.sync.messages import Resumed
from crosscard.trainer.calls import GRACE_SECONDS, in_background

_RESTORE_SECONDS = GRACE + 2
_OVERDUE_SECONDS = 1.0


class ServerRollout:
    """The `Rollout` of `servers`, by replica. Up to `spare` of them may be left out."""

    def __init__(
        self,
        servers: Mapping[Hashable, ServerControl],
        pause: PauseMode | None,
        spare: int,
        timeout: float,
        buffers: Collection[str],
    ) -> None:
        self._servers, self._spare, self._timeout = servers, spare, timeout
        self.buffers = buffers
        self._modes = {replica: pause for replica, server in servers.items() if pause and server.commits_by_socket}
        self._cues = {replica: Cue() for replica in servers if replica not in self._modes}
        self._failed: dict[Hashable, tuple[CrosscardError, float]] = {}
        self.asked: list[Hashable] = []
        """The replicas that have been asked to commit, in order."""
        self.left_out: dict[Hashable, CrosscardError] = {}
        self._resumed: list[Resumed] = []
        self._answers = {replica: in_background(partial(self._commit, replica, pause)) for replica in self._cues}

    def commit(self, replicas: Collection[Hashable]) -> Mapping[Hashable, str]:
        self.asked += replicas
        for replica in self._cues.keys() & replicas:
            self._cues[replica].give()
        return self._modes

    def resumed(self, replica: Hashable, answer: Resumed) -> None:
        self._resumed.append(answer)

    def failures(self) -> Mapping[Hashable, CrosscardError]:
        if not self._failed:
            return {}
        # A worker's own account, over the sync's socket, says more than its request's failure. Let it arrive first.
        before = time.monotonic() - GRACE_SECONDS
        failed = list(self._failed.items())
        return {replica: error for replica, (error, at) in failed if at < before and replica not in self.left_out}

    def leave_out(self, replica: Hashable, error: CrosscardError) -> bool:
        if replica not in self.left_out:
            if len(self.left_out) >= self._spare:
                return False
            self.left_out[replica] = error
            if replica in self._cues:
                self._cues[replica].withdraw()
        return True

    def results(self) -> list[Resumed]:
        """Wait for each server that holds the version to say that it runs again."""
        answers = {replica: answer for replica, answer in self._answers.items() if replica not in self.left_out}
        wait(answers.values(), self._timeout)
        committed = self._resumed
        for replica, answer in answers.items():
            try:
                committed.append(self._result(self._servers[replica], answer))
            except CrosscardError as error:
                if not self.leave_out(replica, error):
                    raise
        return committed

    def abandon(self, error: BaseException) -> None:
        """After a failure, undo the pauses if nothing was written. Call it once the workers have been hung up on."""
        for cue in self._cues.values():
            cue.withdraw()
        if getattr(error, "weights_touched", False):
            return
        # Past a deadline, hardly wait for the answer: a frozen server acts on the request once it thaws.
        seconds = _OVERDUE_SECONDS if isinstance(error, DeadlineError) else _RESTORE_SECONDS
        wait([in_background(partial(self._servers[replica].restore, seconds)) for replica in self.asked], seconds)

    def _commit(self, replica: Hashable, pause: PauseMode | None) -> Resumed | None:
        try:
            return self._servers[replica].commit(pause, self._cues[replica], MAX_TIMEOUT)
        except Exception as error:
            cause = error if isinstance(error, CrosscardError) else PeerLostError(f"The server failed: {error}")
            self._failed[replica] = cause, time.monotonic()
            raise

    def _result(self, server: ServerControl, answer: "Future[Resumed | None]") -> Resumed:
        if not answer.done() or (committed := answer.result()) is None:
            raise DeadlineError(
                f"The workers of {server.url} finished, but it did not answer within {self._timeout:g} s. See its log."
            )
        return committed
