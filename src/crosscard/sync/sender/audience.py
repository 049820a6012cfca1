"""The receivers of one version, less those that fail and may be left out."""

from collections.abc import Callable, Collection, Hashable, Sequence

from crosscard.errors import CrosscardError
from crosscard.sync.sender.peer import Peer, replica_of
from crosscard.sync.sender.rollout import Rollout


class Audience:
    """Without a `rollout` to allow otherwise, any receiver's failure is the version's."""

    def __init__(self, peers: Sequence[Peer], rollout: Rollout | None, on_loss: Callable[[Peer], None]) -> None:
        self.peers = list(peers)
        self._rollout, self._on_loss = rollout, on_loss

    def each(self, call: Callable[[Peer], None]) -> None:
        for peer in self.peers:
            try:
                if peer in self.peers:  # it may have gone with another of its replica
                    call(peer)
            except CrosscardError as error:
                if not self.leave_out([peer], error):
                    raise

    def check(self) -> None:
        """Take in the failures that the receivers' connections do not show."""
        for replica, error in self._rollout.failures().items() if self._rollout else ():
            if not self._leave_out(replica, error):
                raise error

    def leave_out(self, peers: Collection[Peer], error: CrosscardError) -> bool:
        return bool(peers) and all(self._leave_out(replica, error) for replica in set(map(replica_of, peers)))

    def commit(self) -> None:
        if self._rollout:
            self._rollout.commit(set(map(replica_of, self.peers)))

    def _leave_out(self, replica: Hashable, error: CrosscardError) -> bool:
        if not (self._rollout and self._rollout.leave_out(replica, error)):
            return False
        members = [peer for peer in self.peers if replica_of(peer) == replica]
        self.peers = [peer for peer in self.peers if peer not in members]
        for peer in members:
            peer.close(error)
            self._on_loss(peer)
        return True
