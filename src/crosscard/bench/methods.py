"""The ways of moving weights that the benchmark times. Rank 0 sends, and each call returns when all have received."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from crosscard.bench.rows import Row, shared_file
from crosscard.bench.weights import Weights
from crosscard.errors import UsageError
from crosscard.sync.receiver import Receiver
from crosscard.sync.report import Report
from crosscard.sync.sender import Sender
from crosscard.sync.weights import manifest_of

Move = Callable[[], Report | None]

_LINK_BYTES = 64 << 20


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@contextlib.contextmanager
def opened(row: Row, weights: Weights, folder: Path, timeout: float) -> Iterator[Move]:
    if row.method in ("link", "duplex"):
        yield _link(weights, duplex=row.method == "duplex")
    elif row.method == "safetensors":
        yield _safetensors(weights, shared_file(folder))
    elif row.method != "crosscard":
        yield lambda: _broadcast(weights, in_flight=row.method == "broadcast-in-flight")
    else:
        os.environ["CROSSCARD_PIN"] = str(int(row.pinned))
        address, tensors = folder / "sync", weights.tensors
        if dist.get_rank():
            with Receiver(address, tensors, timeout) as receiver:
                yield receiver.receive
        else:
            with Sender(address, dist.get_world_size() - 1, row.transport, row.delta, timeout) as sender:
                manifest = manifest_of(tensors)
                yield lambda: sender.send(iter(tensors.items()), manifest) if row.stream else sender.send(tensors)


def _link(weights: Weights, duplex: bool) -> Move:
    """The weights' size in large copies to pinned memory, while with `duplex` the receivers copy as much from it.

    A dense sync does both at once, so that is its floor.
    """
    card = weights.device.type != "cpu"
    size = min(_LINK_BYTES, weights.nbytes)
    source = torch.ones(size, dtype=torch.uint8, device=weights.device)
    destination = torch.ones(size, dtype=torch.uint8, pin_memory=card)
    if dist.get_rank():
        source, destination = destination, source

    def move() -> None:
        if duplex or dist.get_rank() == 0:
            for start in range(0, weights.nbytes, size):
                destination[: weights.nbytes - start].copy_(source[: weights.nbytes - start], non_blocking=card)
            synchronize(weights.device)
        if duplex:
            dist.barrier()

    return move


def _broadcast(weights: Weights, in_flight: bool) -> None:
    staged = weights.device.type == "xpu"  # gloo takes CPU and CUDA tensors only
    sending, pending = dist.get_rank() == 0, []
    for tensor in weights.tensors.values():
        carrier = tensor if not staged else tensor.cpu() if sending else torch.empty_like(tensor, device="cpu")
        work = dist.broadcast(carrier, 0, async_op=in_flight)
        if work or staged:
            pending.append((work, tensor, carrier))
    for work, tensor, carrier in pending:
        if work:
            work.wait()
        if staged and not sending:
            tensor.copy_(carrier)
    synchronize(weights.device)
    dist.barrier()


def _safetensors(weights: Weights, path: Path) -> Move:
    try:
        from safetensors.torch import load_file, save_file
    except ImportError:
        raise UsageError("This row needs safetensors. Install crosscard's `bench` extra.") from None
    space = os.statvfs(path.parent)
    if (free := space.f_bavail * space.f_frsize) < 1.1 * weights.nbytes:
        raise UsageError(f"{path.parent} has {free / 1e9:.2f} GB free for {weights.nbytes / 1e9:.2f} GB of weights.")

    def move() -> None:
        if dist.get_rank() == 0:
            save_file(weights.tensors, path)
        dist.barrier()
        if dist.get_rank():
            for name, tensor in load_file(path).items():
                weights.tensors[name].copy_(tensor)
            synchronize(weights.device)
        dist.barrier()
        if dist.get_rank() == 0:
            path.unlink()

    return move
