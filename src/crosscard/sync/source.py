"""The weights handed to `send`, in any of their forms."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from operator import attrgetter
from typing import Any

import torch

from crosscard.errors import MismatchError, UsageError
from crosscard.sync.image import Image
from crosscard.sync.manifest import (
    MAX_TENSORS,
    TensorSpec,
    check_cast,
    check_count,
    check_shape,
    no_place,
    not_sent,
    parse_manifest,
)
from crosscard.sync.report import Report
from crosscard.sync.sharded import announce, follow, is_follower, is_sharded, whole

Held = torch.nn.Module | Mapping[str, torch.Tensor]
_READERS: tuple[Callable[[torch.Tensor], Any], ...] = (
    torch.Tensor.data_ptr,
    torch.Tensor.stride,
    attrgetter("dtype"),
    attrgetter("shape"),
)
_LOOK_AHEAD_BYTES = 64 << 20
Weights = Held | Iterable[tuple[str, torch.Tensor]]


def tensors_of(weights: Held) -> Mapping[str, torch.Tensor]:
    if isinstance(weights, torch.nn.Module):
        return {name: value for name, value in weights.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
    return weights


def manifest_of(weights: Held) -> list[TensorSpec]:
    """The manifest of a Module or mapping, with tied tensors marked."""
    tensors = tensors_of(weights)
    check_count(len(tensors))
    first_names: dict[object, str] = {}
    rows = []
    for name, tensor in tensors.items():
        _check_tensor(name, tensor)
        by_memory = tensor.numel() and not (is_sharded(tensor) or tensor.is_conj() or tensor.is_neg())
        first = first_names.setdefault((tensor.device, _locate(tensor)) if by_memory else id(tensor), name)
        rows.append((name, tensor.dtype, tensor.shape, None if first == name else first))
    return parse_manifest(rows)


def device_of(tensors: Iterable[torch.Tensor]) -> torch.device:
    """The first card that holds one of `tensors`, or else the CPU."""
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


def _locate(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple(read(tensor) for read in _READERS)


def _places(tensors: Mapping[str, torch.Tensor]) -> list[list[Any]]:
    """`_locate` for many tensors. This runs before every sync, so the loops stay in C."""
    return [list(map(read, tensors.values())) for read in _READERS]


def _check_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise UsageError(f"{name!r} is a {type(tensor).__name__}, not a tensor. Convert it or leave it out.")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        raise UsageError(f"{name!r} is a sparse, quantised, nested or meta tensor. Give its values as a dense tensor.")


class Survey:
    """The manifest of weights that stay put. It is the same object from sync to sync until a tensor moves."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.manifest = manifest_of(tensors)
        self.device = device_of(tensors.values())
        self.sharded = any(map(is_sharded, tensors.values()))
        self._names = list(tensors)
        self._places = None if self.sharded else _places(tensors)

    @classmethod
    def of(cls, tensors: Mapping[str, torch.Tensor], last: "Survey | None") -> "Survey":
        # A new value that is no plain tensor fails the comparison, and gets its error from the new survey.
        with contextlib.suppress(TypeError, RuntimeError):
            if last and last._names == list(tensors) and last._places == _places(tensors):
                return last
        return cls(tensors)


class Source:
    """One version's tensors on their way to an encoder."""

    def __init__(self, weights: Weights) -> None:
        self.held: Mapping[str, torch.Tensor] | None = None
        self.survey: Survey | None = None
        self.device = torch.device("cpu")
        self.sharded = False
        self.broken = False
        """The stream itself has raised."""
        self.seconds = 0.0
        """Time spent waiting for the stream."""
        self.absent: set[int] = set()
        """Entries that the stream left out, as it gave the tensors they are tied to."""
        if isinstance(weights, torch.nn.Module | Mapping):
            self.held = tensors_of(weights)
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
        if isinstance(item, tuple | list) and len(item) == 2 and is_sharded(item[1]):
            self.sharded = True
            return item[0], whole(item[1])
        return item

    def inspect(self, last: Survey | None, look_ahead: bool) -> None:
        """Look at the weights, or at the head of a stream, to learn where they are.

        With `look_ahead`, look past a few plain tensors, such as buffers, to see whether a stream is sharded.
        """
        if self.held is not None:
            self.survey = Survey.of(self.held, last)
            self.device, self.sharded = self.survey.device, self.survey.sharded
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
    def follows(self) -> bool:
        """This rank only gathers, for rank 0 to send."""
        return self.sharded and is_follower()

    @property
    def resident(self) -> Mapping[str, torch.Tensor] | None:
        """The tensors, when all of them are whole and stay valid for the whole sync."""
        return None if self.sharded else self.held

    def entries(
        self, image: Image, manifest: Sequence[TensorSpec], ties: Collection[tuple[str, str]]
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Each entry of `image` with its tensor, in the stream's order. Either name of a pair in `ties` will do."""
        specs = {spec.name: spec for spec in manifest}
        seen: set[str] = set()
        self.absent = set(range(len(image.entries)))
        asked = time.perf_counter()
        for item in self._stream():
            self.seconds += time.perf_counter() - asked
            name, tensor = _pair(item)
            if name not in specs:
                raise no_place([name])
            if name in seen:
                raise MismatchError(f"The name {name!r} appears twice. Give each tensor once.")
            seen.add(name)
            check_shape(name, tensor.shape, specs[name].shape)
            for index in image.indices.get(specs[name].tied_to or name, ()):
                if index in self.absent:
                    if tensor.dtype != image.entries[index].dtype:
                        check_cast(name, tensor.dtype, image.entries[index].dtype)
                    self.absent.remove(index)
                    yield index, tensor
            del item, tensor  # the stream may need this memory for its next tensor
            asked = time.perf_counter()
        roots = dict(ties)
        fed = {roots.get(name, name) for name in seen}
        names = [image.entries[index].name for index in sorted(self.absent)]
        if missing := [name for name in names if roots.get(name, name) not in fed]:
            raise not_sent(missing)

    def drain(self) -> None:
        """Run the stream to its end: other ranks wait in its collectives, and PEFT unmerges there."""
        self._head.clear()
        if self.survey is None or self.sharded:
            # The limit ends an endless stream.
            deque(islice(self._items if self.broken else self._rest(), MAX_TENSORS), maxlen=0)


def on_every_rank(source: Source, send: Callable[[], Report | None]) -> Report:
    """Call `send`, run the stream to its end, and give every rank of a sharded source rank 0's report or error.

    `send` returns None on a rank that follows.
    """
    try:
        report = send()
    except Exception as error:
        with contextlib.suppress(Exception):  # the first failure is the one to report
            source.drain()
        # After a stream's own failure, the other ranks are not in the collective that would tell them.
        if source.sharded and not source.broken:
            if source.follows:
                return follow(source.device)
            with contextlib.suppress(Exception):
                announce(error, source.device)
        raise
    if report is None or source.follows:
        source.drain()
        return follow(source.device)
    if source.sharded:
        announce(report, source.device)
    return report


def _pair(item: Any) -> tuple[str, torch.Tensor]:
    if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)):
        raise UsageError(
            f"The stream gave a {type(item).__name__}, not a (name, tensor) pair. Try `model.named_parameters()`."
        )
    _check_tensor(*item)
    return item[0], item[1]
