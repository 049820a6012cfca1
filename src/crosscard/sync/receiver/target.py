"""What a receiver writes into."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch

from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.format.route import Route


class Target(ABC):
    """The weights on a receiver's side. An exception from any method fails the sync on both sides."""

    device: torch.device

    replica: str | None = None
    """Shared by receivers that each hold a shard of one model. Together they must hold all of every tensor."""

    def manifest(self) -> Sequence[TensorSpec] | None:
        """The tensors this target expects, where it knows them. They stand in for a stream's missing manifest."""
        return None

    @abstractmethod
    def accept(self, manifest: Sequence[TensorSpec]) -> dict[str, torch.dtype]:
        """Name the tensors that have a place here, each with the dtype it must arrive in. Writes nothing.

        Called once for each connection and manifest. Raises `MismatchError` for a manifest that cannot fit.
        """

    def check(self) -> None:  # noqa: B027
        """Raise if the weights cannot be written just now. Called before each version, and writes nothing."""

    @abstractmethod
    def open(self) -> Sequence[Route] | None:
        """Start a version; from here on the weights count as touched.

        Returns the routes to write through, as the same object for as long as they hold, or None to have
        `load` called instead. Every sync to a target without routes is dense.
        """

    def load(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        """Load one version. Each tensor is whole, on `device`, and the target's to keep."""
        raise NotImplementedError
