"""The transport alone, and its baselines. Rank 0 sends, and each call returns when all have received."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from crosscard import ChecksumError, Receiver, Sender, UsageError
from crosscard.bench.rig import Sample, Sync, synchronize
from crosscard.bench.rows import Row, Task, shared_file
from crosscard.bench.weights import Weights
from crosscard.sync.weights import manifest_of

_LINK_BYTES = 64 << 20


class TransportRig:
    """A receiver is a plain process, which holds the tensors fused."""

    def __init__(self, task: Task, device: torch.device, rank: int) -> None:
        ranks, timeout = task.receivers + 1, timedelta(seconds=task.timeout)
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))  # the ranks share the cores
        dist.init_process_group("gloo", f"file://{task.folder}/store", timeout, world_size=ranks, rank=rank)
        self._task, self._weights = task, Weights(task.nbytes, device, fused=rank > 0)

    def prepare(self, row: Row) -> None:
        self._weights.choose_share(row.share)
        self._weights.clear()

    @contextlib.contextmanager
    def opened(self, row: Row) -> Iterator[Sync]:
        task, weights, tensors = self._task, self._weights, self._weights.tensors
        os.environ["CROSSCARD_PIN"] = str(int(row.pinned))
        if row.method in ("link", "duplex"):
            yield _link(weights, duplex=row.method == "duplex")
        elif row.method == "safetensors":
            yield _safetensors(weights, shared_file(Path(task.folder)))
        elif row.method != "crosscard":
            yield lambda _: _broadcast(weights, in_flight=row.method == "gloo-in-flight")
        elif dist.get_rank():
            with Receiver(os.environ["CROSSCARD_ADDRESS"], tensors, task.timeout) as receiver:
                yield lambda sample: sample.note(receiver.receive())
        else:
            address, manifest = os.environ["CROSSCARD_ADDRESS"], manifest_of(tensors)
            with Sender(address, task.receivers, row.transport, row.delta, task.timeout) as sender:
                yield lambda sample: sample.note(
                    sender.send(iter(tensors.items()), manifest) if row.stream else sender.send(tensors)
                )

    @contextlib.contextmanager
    def step(self, row: Row, version: int, sample: Sample) -> Iterator[None]:
        if dist.get_rank() == 0:
            self._weights.become(version)
        synchronize(self._weights.device)
        dist.barrier()
        yield
        dist.barrier()  # a check must not compete with a sync that is still being timed
        if dist.get_rank() and row.method not in ("link", "duplex") and not self._weights.equal(version):
            raise ChecksumError(f"Row {row.key!r} left the receiver with wrong weights at version {version}.")
        dist.barrier()


def _link(weights: Weights, duplex: bool) -> Sync:
    """The weights' size in large copies to pinned memory, while with `duplex` the receivers copy as much from it.

    A dense sync does both at once, so that is its floor.
    """
    card = weights.device.type != "cpu"
    size = min(_LINK_BYTES, weights.nbytes)
    source = torch.ones(size, dtype=torch.uint8, device=weights.device)
    destination = torch.ones(size, dtype=torch.uint8, pin_memory=card)
    if dist.get_rank():
        source, destination = destination, source

    def move(_: Sample) -> None:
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


def _safetensors(weights: Weights, path: Path) -> Sync:
    try:
        from safetensors.torch import load_file, save_file
    except ImportError:
        raise UsageError("This row needs safetensors. Install crosscard's `bench` extra.") from None
    space = os.statvfs(path.parent)
    if (free := space.f_bavail * space.f_frsize) < 1.1 * weights.nbytes:
        raise UsageError(f"{path.parent} has {free / 1e9:.2f} GB free for {weights.nbytes / 1e9:.2f} GB of weights.")

    def move(_: Sample) -> None:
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
