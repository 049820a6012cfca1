"""What a sender needs from whoever controls its receivers, for a version that is staged and then committed."""

from collections.abc import Collection, Hashable, Mapping
from typing import Protocol

from crosscard.errors import CrosscardError
from crosscard.sync.messages import Resumed


class Rollout(Protocol):
    """One version's way into a set of servers, each of which is one replica."""

    buffers: Collection[str]
    """The only tensors that need not be finite."""

    def commit(self, replicas: Collection[Hashable]) -> Mapping[Hashable, str]:
        """These hold all that they can stage. Have them stand still and write it, without waiting for that.

        Returns those that the sender is to ask itself, through their receiver, each with the mode to pause in.
        """

    def resumed(self, replica: Hashable, answer: Resumed) -> None:
        """One of those runs again."""

    def failures(self) -> Mapping[Hashable, CrosscardError]:
        """The replicas that have failed apart from their connections. Asked often."""

    def leave_out(self, replica: Hashable, error: CrosscardError) -> bool:
        """Whether the version goes on without `replica`."""
