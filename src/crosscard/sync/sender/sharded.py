"""FSDP2 trainers: every rank calls `send`, all gather each tensor, and rank 0 talks to the receivers."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from crosscard import errors
from crosscard.link.messages import Failure
from crosscard.sync.report import Report
from crosscard.sync.weights import whole as whole

# gloo's thread needs the GIL to free a broadcast's tensor, and aborts the process if the interpreter is shutting down
# by then. So the last broadcasts stay referenced here.
_spent: list[Any] = []

T = TypeVar("T")


class _Outcome(msgspec.Struct):
    value: msgspec.Raw = msgspec.field(default_factory=lambda: msgspec.Raw(msgspec.msgpack.encode(None)))
    failure: Failure | None = None
    weights_touched: bool = False


def is_other_rank() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_rank() > 0


def from_rank_zero(action: Callable[[], T], kind: Any, device: torch.device) -> T:
    """The result, of the type `kind`, or the error of `action`. Every rank calls this, and rank 0 alone acts."""
    if is_other_rank():
        received: T = receive_outcome(device, kind)
        return received
    try:
        result = action()
    except Exception as error:
        broadcast_outcome(error, device)
        raise
    broadcast_outcome(result, device)
    return result


def broadcast_outcome(outcome: object, device: torch.device) -> None:
    """Give the other ranks the result, or the error, of what rank 0 did."""
    if isinstance(outcome, BaseException):
        message = _Outcome(failure=Failure.of(outcome), weights_touched=getattr(outcome, "weights_touched", False))
    else:
        message = _Outcome(msgspec.Raw(msgspec.msgpack.encode(outcome)))
    _broadcast(msgspec.msgpack.encode(message), device)


def receive_outcome(device: torch.device, kind: Any = Report) -> Any:
    """Return or raise what rank 0 did. The trainer's process group sets the deadline."""
    outcome = msgspec.msgpack.decode(_broadcast(b"", device), type=_Outcome)
    if (failure := outcome.failure) is None:
        return msgspec.msgpack.decode(outcome.value, type=kind)
    # The same class on every rank, so that all take the same way through the trainer's handlers.
    kinds = {each.__name__: each for each in errors.CrosscardError.__subclasses__()}
    error = kinds.get(failure.kind, errors.PeerLostError)(f"Rank 0 gave up the sync: {failure.text}")
    error.weights_touched = outcome.weights_touched
    raise error


def on_any_rank(flags: list[bool], device: torch.device) -> list[bool]:
    """Whether each flag is set on some rank."""
    counts = torch.tensor(flags, dtype=torch.int32, device=_reached_by_group(device))
    work: Any = dist.all_reduce(counts, async_op=True)
    work.wait()
    _spent[:] = [work] if "gloo" in dist.get_backend() else ()
    return counts.bool().tolist()


def _reached_by_group(device: torch.device) -> torch.device:
    if "gloo" not in dist.get_backend() and device.type == "cpu":  # offloaded shards, in a group of cards
        return torch.accelerator.current_accelerator() or device
    return device


def _broadcast(data: bytes, device: torch.device) -> bytes:
    gloo, device = "gloo" in dist.get_backend(), _reached_by_group(device)
    size = torch.tensor(len(data), device=device)
    first = _share(size)
    payload = torch.tensor(list(data.ljust(int(size))), dtype=torch.uint8, device=device)
    second = _share(payload)
    _spent[:] = (first, second) if gloo else ()
    return bytes(payload.tolist())


def _share(tensor: torch.Tensor) -> Any:
    work: Any = dist.broadcast(tensor, 0, async_op=True)
    work.wait()
    return work
