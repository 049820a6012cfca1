"""The weights handed to `send`, in any of their forms."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeVar, cast

import torch

from crosscard.errors import MismatchError, UsageError
from crosscard.sync.codec.coder import Named
from crosscard.sync.format.image import Image
from crosscard.sync.format.manifest import (
    MAX_TENSORS,
    TensorSpec,
    check_cast,
    check_count,
    check_shape,
    no_place,
    not_sent,
)
from crosscard.sync.report import Report
from crosscard.sync.sender.codes import Codes
from crosscard.sync.sender.derived import DerivedWeights
from crosscard.sync.sender.sharded import broadcast_outcome, is_other_rank, receive_outcome, whole
from crosscard.sync.weights import Held, Survey, check_loaded, check_tensor, device_of, is_sharded, tensors_of

T = TypeVar("T")

_LOOK_AHEAD_BYTES = 64 << 20
_PAIRS = (tuple, list)
Weights = Held | Iterable[tuple[str, torch.Tensor]]


class Source:
    """One version's tensors on their way to an encoder."""

    def __init__(self, weights: Weights) -> None:
        self.held: Mapping[str, torch.Tensor] | None = None
        self.derived = weights.recipes() if isinstance(weights, DerivedWeights) else None
        """The recipes, where the tensors are computed as they are read."""
        self.survey: Survey | None = None
        self.device = torch.device("cpu")
        self.sharded = self.derived is not None and self.derived.sharded
        self.broken = False
        """The stream itself has raised."""
        self.released = False
        """The caller has been told that the weights may change."""
        self.seconds = 0.0
        """Time spent waiting for the stream."""
        self.absent: set[int] = set()
        """Entries that the stream left out, as it gave the tensors they are tied to."""
        if isinstance(weights, torch.nn.Module | Mapping):
            self.held = tensors_of(weights) if self.derived is None else self.derived
            weights = self.held.items()
        elif isinstance(weights, str | torch.Tensor) or not isinstance(weights, Iterable):
            raise UsageError(
                f"The weights are a {type(weights).__name__}. Pass a Module, a mapping, or (name, tensor) pairs."
            )
        self._items: Iterator[Any] = iter(weights)
        self._head: deque[Any] = deque()

    def _stream(self) -> Iterator[Any]:
        while self._head:
            yield self._head.popleft()
        yield from self._rest()

    def _rest(self) -> Iterator[Any]:
        try:
            yield from map(self._gather, self._items)
        except Exception:
            self.broken = True
            raise

    def _gather(self, item: Any) -> Any:
        if isinstance(item, _PAIRS) and len(item) == 2 and is_sharded(item[1]):
            self.sharded = True
            check_loaded(*item)
            return item[0], whole(item[1])
        return item

    def inspect(self, last: Survey | None, look_ahead: bool) -> None:
        """Look at the weights, or at the head of a stream, to learn where they are.

        With `look_ahead`, look past a few plain tensors, such as buffers, to see whether a stream is sharded.
        """
        if self.held is not None:
            self.survey = Survey.of(self.held if self.derived is None else self.derived.likenesses, last)
            self.device, self.sharded = self.survey.device, self.survey.sharded
            self.survey.check_loaded()
            if self.derived is not None:
                self.derived.check_loaded()
            return
        room = _LOOK_AHEAD_BYTES if look_ahead else -1
        for name, tensor in map(_pair, islice(self._rest(), MAX_TENSORS)):
            room -= tensor.nbytes
            last_look = self.sharded or room < 0
            self._head.append((name, tensor if last_look else tensor.detach().clone()))
            if last_look:
                break
        check_count(len(self._head))
        self.device = device_of(tensor for _, tensor in self._head)

    @property
    def only_gathers(self) -> bool:
        """This rank only gathers, for rank 0 to send."""
        return self.sharded and is_other_rank()

    @property
    def resident(self) -> Mapping[str, torch.Tensor] | None:
        """The tensors, when all of them are whole and stay valid for the whole sync."""
        return None if self.sharded or self.released else self.held

    def passed(self) -> "Source":
        """What is left of it once the weights have moved on. It keeps none of them alive."""
        empty = Source(())
        empty.released, empty.absent = True, self.absent
        return empty

    def entries(
        self, image: Image, manifest: Sequence[TensorSpec], ties: Collection[tuple[str, str]], codes: Codes | None
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Each entry of `image` with its tensor, in the stream's order. Either name of a pair in `ties` will do."""
        seen: set[str] = set()
        self.absent = set(range(len(image.entries)))
        tensors = self._checked(manifest, seen)
        yield from indexed(codes.added_to(tensors) if codes else tensors, image, self.absent)
        roots = dict(ties)
        fed = {roots.get(name, name) for name in seen}
        uncoded = [name for name in codes.coder.sources if name not in seen] if codes else []
        names = uncoded or [image.entries[index].name for index in sorted(self.absent)]
        if missing := [name for name in names if roots.get(name, name) not in fed]:
            raise not_sent(missing)

    def _checked(self, manifest: Sequence[TensorSpec], seen: set[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """Each tensor, under the first of the names that it is tied to."""
        specs = {spec.name: spec for spec in manifest}
        asked = time.perf_counter()
        for item in self._stream():
            self.seconds += time.perf_counter() - asked
            name, tensor = _pair(item)
            if (spec := specs.get(name)) is None:
                raise no_place([name])
            if name in seen:
                raise MismatchError(f"The name {name!r} appears twice. Give each tensor once.")
            seen.add(name)
            if tensor.shape != spec.shape:
                check_shape(name, tensor.shape, spec.shape)
            yield spec.tied_to or name, tensor
            del item, tensor
            asked = time.perf_counter()

    def drain(self) -> None:
        """Run the stream to its end: other ranks wait in its collectives, and PEFT unmerges there."""
        self._head.clear()
        if self.sharded or (self.survey is None and self.derived is None):
            # The limit ends an endless stream.
            deque(islice(self._items if self.broken else self._rest(), MAX_TENSORS), maxlen=0)


def indexed(tensors: Named, image: Image, wanted: set[int]) -> Iterator[tuple[int, torch.Tensor]]:
    """Each tensor, for each of its entries that is `wanted`. Those are taken out of the set."""
    for name, tensor in tensors:
        for index in image.indices.get(name, ()):
            if index in wanted:
                if tensor.dtype != image.entries[index].dtype:
                    check_cast(name, tensor.dtype, image.entries[index].dtype)
                wanted.remove(index)
                yield index, tensor
        del tensor  # the stream may need this memory for its next tensor


def on_every_rank(source: Source, send: Callable[[], T | None]) -> T | Report:
    """Call `send`, run the stream to its end, and give every rank of a sharded source rank 0's report or error.

    `send` returns None on a rank that only gathers.
    """
    try:
        report = send()
    except Exception as error:
        with contextlib.suppress(Exception):  # the first failure is the one to report
            source.drain()
        # After a stream's own failure, the other ranks are not in the collective that would tell them.
        if source.sharded and not source.broken:
            if source.only_gathers:
                return cast(Report, receive_outcome(source.device))
            with contextlib.suppress(Exception):
                broadcast_outcome(error, source.device)
        raise
    if report is None or source.only_gathers:
        source.drain()
        return cast(Report, receive_outcome(source.device))
    if source.sharded:
        broadcast_outcome(report, source.device)
    return report


def _pair(item: Any) -> tuple[str, torch.Tensor]:
    if not (isinstance(item, _PAIRS) and len(item) == 2 and isinstance(item[0], str)):
        raise UsageError(
            f"The stream gave a {type(item).__name__}, not a (name, tensor) pair. Try `model.named_parameters()`."
        )
    check_tensor(*item)
    check_loaded(*item)
    return item[0], item[1]
