"""Reads a trainer's batches ahead of it. The trainer still gets the same ones, in the same order."""

from collections import deque
from collections.abc import Iterator
from typing import Any

_END = object()
"""Among the batches, where one epoch gives way to the next."""


class Lookahead:
    """Stands between `Trainer.get_batch_samples` and each epoch's iterator."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._theirs: Iterator[Any] | None = None
        self._source: Iterator[Any] = iter(())
        self._epoch = 0
        """That of `_source`."""
        self._given: list[Any] = []
        """The batches of this optimiser step."""
        self._ahead: deque[Any] = deque()

    def batches(self, theirs: Iterator[Any]) -> Iterator[Any]:
        """Those of one optimiser step are taken from this, in place of the epoch's own iterator."""
        if theirs is not self._theirs:
            self._begin_epoch(theirs)
        self._given = []
        while (batch := self._next()) is not _END:
            self._given.append(batch)
            yield batch

    def after(self, batch: Any, distance: int) -> Any:
        """The batch that is `distance` after this one, or None if training ends before it."""
        state, accumulated = self._trainer.state, self._trainer.args.gradient_accumulation_steps
        place = next((place for place, each in enumerate(self._given) if each is batch), None)
        if place is None or place + distance >= (state.max_steps - state.global_step) * accumulated:
            return None
        while len(known := [*self._given, *(each for each in self._ahead if each is not _END)]) <= place + distance:
            if (read := next(self._source, _END)) is _END and not self._read_on(self._epoch + 1):
                return None
            self._ahead.append(read)
        return known[place + distance]

    def _next(self) -> Any:
        if not self._ahead:
            return next(self._source, _END)
        return _END if self._ahead[0] is _END else self._ahead.popleft()

    def _begin_epoch(self, theirs: Iterator[Any]) -> None:
        first, self._theirs = self._theirs is None, theirs
        while self._ahead:
            if self._ahead.popleft() is _END:  # so it has been begun here, and their iterator is never started
                return
        self._source, self._epoch = theirs, int(self._trainer.state.epoch or 0) if first else self._epoch + 1

    def _read_on(self, epoch: int) -> bool:
        if epoch >= self._trainer.state.num_train_epochs or (self._ahead and self._ahead[-1] is _END):
            return False
        loader = self._trainer.callback_handler.train_dataloader
        for each in loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None):
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)  # type: ignore[union-attr]
        self._source, self._epoch = iter(loader), epoch
        return True
