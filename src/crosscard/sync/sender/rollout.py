"""What a sender needs from whoever controls its receivers, for a version that is staged and then committed."""

from collections.abc import Collection, Hashable, Mapping
from typing import Protocol

from crosscard.errors import CrosscardError


class Rollout(Protocol):
    """One version's way into a set of servers, each of which is one replica."""

    buffers: Collection[str]
    """The only tensors that need not be finite."""

    def commit(self, replicas: Collection[Hashable]) -> None:
        """These hold all that they can stage. Have them stand still and write it, without waiting for that."""

    def failures(self) -> Mapping[Hashable, CrosscardError]:
        """The replicas that have failed apart from their connections. Asked often."""

    def leave_out(self, replica: Hashable, error: CrosscardError) -> bool:
        """Whether the version goes on without `replica`."""
