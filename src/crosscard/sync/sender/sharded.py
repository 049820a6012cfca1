"""FSDP2 trainers: every rank calls `send`, all gather each tensor, and rank 0 talks to the receivers."""

from typing import Any

import msgspec
import torch
import torch.distributed as dist

from crosscard import errors
from crosscard.sync.control.messages import Failure
from crosscard.sync.report import Report
from crosscard.sync.weights import whole as whole

# gloo's thread needs the GIL to free a broadcast's tensor, and aborts the process if the interpreter is shutting down
# by then. So the last broadcasts stay referenced here.
_spent: list[Any] = []


class _Outcome(msgspec.Struct):
    report: Report | None = None
    failure: Failure | None = None
    weights_touched: bool = False


def is_other_rank() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_rank() > 0


def broadcast_outcome(outcome: Report | BaseException, device: torch.device) -> None:
    """Give the other ranks the result of rank 0's sync."""
    if isinstance(outcome, Report):
        message = _Outcome(report=outcome)
    else:
        message = _Outcome(None, Failure.of(outcome), getattr(outcome, "weights_touched", False))
    _broadcast(msgspec.msgpack.encode(message), device)


def receive_outcome(device: torch.device) -> Report:
    """Return or raise what rank 0 did. The trainer's process group sets the deadline."""
    outcome = msgspec.msgpack.decode(_broadcast(b"", device), type=_Outcome)
    if outcome.report is not None:
        return outcome.report
    failure = outcome.failure or Failure("", "no result")
    # The same class on every rank, so that all take the same way through the trainer's handlers.
    kinds = {kind.__name__: kind for kind in errors.CrosscardError.__subclasses__()}
    error = kinds.get(failure.kind, errors.PeerLostError)(f"Rank 0 gave up the sync: {failure.text}")
    error.weights_touched = outcome.weights_touched
    raise error


def _broadcast(data: bytes, device: torch.device) -> bytes:
    gloo = "gloo" in dist.get_backend()
    if not gloo and device.type == "cpu":  # offloaded shards, in a group of cards
        device = torch.accelerator.current_accelerator() or device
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
