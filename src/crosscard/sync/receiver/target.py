"""What a receiver writes into."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from crosscard.sync.format.coding import Coding
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.format.route import Route


class Group(NamedTuple):
    """Tensors that a target loads itself, and only together."""

    names: tuple[str, ...]
    reason: str
    """Why they have no routes."""


class Split(NamedTuple):
    """Routes for some of the accepted tensors, and a group for each of the others."""

    routes: Sequence[Route]
    groups: Sequence[Group]
    coding: Coding | None = None
    """The routes take its entries in place of its sources. Until the sender has agreed to it, `load` is called."""


class Target(ABC):
    """The weights on a receiver's side. An exception from any method fails the sync on both sides."""

    device: torch.device

    replica: str | None = None
    """Shared by receivers that each hold a shard of one model. Together they must hold all of every tensor."""

    follows_moves = False
    """It gives new routes whenever a destination's address changes, so the receiver need not look at each."""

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
        `split` asked instead.
        """

    def split(self) -> Split | None:
        """The way to take this version in parts, as the same object for as long as it holds.

        With None, `load` is called, and every sync is dense.
        """
        return None

    def load_groups(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Load one or more whole groups that have changed. The tensors are as for `load`."""
        raise NotImplementedError

    def coding(self, offered: Sequence[Coding]) -> Coding | None:
        """The coding to ask for, after `accept`. `offered` are those that other receivers have proved."""
        return None

    def quantise(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The codes and the scale of a matrix, for a target with a coding. The weights may be in use meanwhile."""
        raise NotImplementedError

    def least(self, value: int) -> int:
        """The smallest `value` among receivers whose loads wait for each other, as in a collective. All of them call.

        Through this they decide alike which groups to load, and when.
        """
        return value

    def load(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        """Load one version. Each tensor is whole, on `device`, and the target's to keep."""
        raise NotImplementedError
