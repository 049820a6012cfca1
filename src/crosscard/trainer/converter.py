"""What becomes of the caller's weights before they travel."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from crosscard.errors import UsageError
from crosscard.policy.adapter import AdapterTensors, LoraMode, checked_mode
from crosscard.sync.sender.source import Weights
from crosscard.trainer.fleet import Fleet
from crosscard.trainer.guard import PolicyGuard
from crosscard.trainer.member import Member


class Converter:
    """This one gives them the server's names. A subclass may take an adapter out of them, as `AdapterTensors`.

    `muster` has the servers of `fleet` connected. With `pauses`, a sync resumes them too.
    """

    def __init__(
        self,
        lora: LoraMode,
        fleet: Fleet[Any],
        policy: PolicyGuard,
        muster: Callable[[], None],
        pauses: bool,
        timeout: float,
    ) -> None:
        self.lora = checked_mode(lora)
        self._fleet, self._policy, self._muster, self._pauses, self._timeout = fleet, policy, muster, pauses, timeout

    def convert(self, weights: Weights) -> Weights:
        return cast(Weights, self._policy.names.weights(weights))

    def last_adapter(self, members: Sequence[Member[Any]]) -> AdapterTensors:
        """From any thread: the adapter as it was last converted, with whatever `members` lack of its base."""
        raise UsageError("No adapter is kept, so none can be sent again.")

    def sends_adapter_of(self, model: torch.nn.Module) -> bool:
        return False

    def can_repeat(self) -> bool:
        """Whether it keeps a copy for `last_adapter`."""
        return False

    def let_go(self) -> None:
        """Keep no trainer's tensors alive."""
