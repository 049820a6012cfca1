"""Probes through torch, on any device. Those of several processes meet in a private `folder`."""

import contextlib
import os
import time
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crosscard.cards.child_main import step
from crosscard.doctor.probes import FIRST_ALLOCATION, STAYED_DENSE, Unavailable, host_ram

if TYPE_CHECKING:
    import torch

IMPORTING = "import torch"
IMPORTING_VLLM = "import vllm"
_SLOW = 6
"""Imports from a cold disk and first kernel builds are slow without being stuck."""
_PARENT_DECIDES = 3600
"""Seconds. The parent's deadline comes first, and it can also stop a wait that torch cannot."""


def allocate(device: str, shown: list[str], index: int) -> dict[str, str]:
    place = _open(device, shown, index)
    import torch

    step("the first allocation")
    # Small tensors are what torch takes a block of FIRST_ALLOCATION bytes for.
    memory = torch.empty(FIRST_ALLOCATION // 4, dtype=torch.uint8, device=place)
    step("the first kernel", _SLOW)
    if bool((memory.fill_(7).cpu() == 7).all()):
        return {"status": "pass"}
    return {"status": "fail", "detail": "the memory did not hold what was written to it"}


def watch_host_ram(device: str, shown: list[str], index: int, size: int) -> dict[str, str]:
    place = _open(device, shown, index)
    import torch

    def take() -> torch.Tensor:
        step("allocating", _SLOW)
        memory = torch.zeros(size, dtype=torch.uint8, device=place)
        memory[-1].item()
        return memory

    return host_ram.measure(take, size)


def copy_to_peer(device: str, shown: list[str], index: int, peer: int, size: int) -> dict[str, str]:
    place = _open(device, shown, index)
    step("the copy between cards")
    sent = _pattern(size, seed=index)
    return _compare(sent.to(place).to(f"{device}:{peer}"), sent)


def read_as_vllm(device: str, shown: list[str], index: int) -> dict[str, str]:
    """Takes the reading with which a vLLM worker starts. vLLM refuses to start on a card that it finds full."""
    place = _open(device, shown, index)
    import torch

    step(IMPORTING_VLLM, _SLOW)
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    try:
        # vLLM's XPU platform puts a query of its own in the place of torch's, as it is imported.
        from vllm.platforms import current_platform
        from vllm.utils.mem_utils import MemorySnapshot
    except ImportError as error:
        raise Unavailable(f"vLLM's reading cannot be imported: {error}") from error
    if current_platform.device_type != device:
        raise Unavailable(f"this vLLM does not run on {device}")
    step("vLLM's memory query")
    try:
        snapshot = MemorySnapshot(device=place)
    except ValueError as error:  # In 0.14 it is for CUDA alone, and the XPU worker does not use it.
        raise Unavailable(f"this vLLM takes no such reading on {device}") from error
    detail = f"vLLM reads {snapshot.free_memory >> 20} of {snapshot.total_memory >> 20} MiB free"
    if snapshot.free_memory:  # A card that is full but still let this process start does not come to exactly 0.
        return {"status": "pass", "detail": detail}
    with contextlib.suppress(RuntimeError):
        detail += f", and torch {getattr(torch, device).mem_get_info(index)[0] >> 20} MiB"
    return {"status": "fail", "detail": detail}


def broadcast(
    device: str, shown: list[str], index: int, backend: str, folder: str, rank: int, ranks: int, size: int
) -> dict[str, str]:
    # As vLLM starts its workers, but on loopback.
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
    for name, value in (("CCL_ATL_TRANSPORT", "ofi"), ("GLOO_SOCKET_IFNAME", "lo"), ("NCCL_SOCKET_IFNAME", "lo")):
        os.environ.setdefault(name, value)
    place = _open(device, shown, index)
    import torch
    import torch.distributed as dist

    if not dist.is_available() or not dist.is_backend_available(backend):
        raise Unavailable(f"this torch was built without {backend}")
    sent = _pattern(size, seed=0)
    data = (sent if rank == 0 else torch.zeros_like(sent)).to("cpu" if backend == "gloo" else place, copy=True)
    _meet(folder, "ready", rank, ranks)
    step(f"the {backend} broadcast", 2)
    store, timeout = f"file://{folder}/store", timedelta(seconds=_PARENT_DECIDES)
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=ranks, timeout=timeout)
    dist.broadcast(data, src=0)
    result = _compare(data, sent)
    _meet(folder, "done", rank, ranks, patience=2)  # A sender that left early would take its memory with it.
    return result


def sync(
    device: str, shown: list[str], index: int, folder: str, rank: int, ranks: int, size: int, transport: Any
) -> dict[str, str]:
    """Rank 0 sends a version, then one with a few changes, and rank 1 compares each."""
    if missing := [name for name in ("msgspec", "numpy", "psutil", "zstandard") if find_spec(name) is None]:
        raise Unavailable(f"this environment lacks {', '.join(missing)}, which crosscard needs")
    place = _open(device, shown, index)
    import torch

    from crosscard import Receiver, Sender

    first = _pattern(size, seed=0).to(torch.bfloat16)
    second = first.clone()
    second[::100] += 1
    weights = {"weight": torch.zeros_like(first).to(place)}
    address = os.path.join(folder, "sync")
    _meet(folder, "ready", rank, ranks)
    step("the sync", _SLOW)
    if rank == 0:
        with Sender(address, transport=transport, delta=True, timeout=_PARENT_DECIDES) as sender:
            for version in (first, second):
                weights["weight"].copy_(version)
                report = sender.send(weights)
        # Without its kernels a sync still works, and no other transport would bring them back: so it passes.
        dense = f"; {STAYED_DENSE} {report.dense_reason}" if report.mode == "dense" else ""
        return {"status": "pass", "detail": ", ".join(report.paths) + dense}
    with Receiver(address, weights, timeout=_PARENT_DECIDES) as receiver:
        results = []
        for version in (first, second):
            receiver.receive()
            results.append(_compare(weights["weight"], version))
    return next((result for result in results if result["status"] != "pass"), results[0])


def _open(device: str, shown: list[str], index: int) -> "torch.device":
    """Starts the runtime, and checks that it numbers the cards as the inventory says."""
    step(IMPORTING, _SLOW)
    import torch

    if device == "cpu":
        return torch.device("cpu")
    step(f"starting torch.{device}", 2)
    module = getattr(torch, device)
    module.init()
    seen = [str(module.get_device_properties(at).uuid) for at in range(module.device_count())]
    # Only cards that both sides name alike can be compared: torch and NVML differ on MIG instances, for one.
    expected = [uuid.removeprefix("GPU-") for uuid in shown]
    if len(seen) != len(expected) or (seen[index] != expected[index] and seen[index] in expected):
        raise LookupError(f"torch sees {len(seen)} card(s), which are not the {len(expected)} expected, in their order")
    module.set_device(index)
    return torch.device(device, index)


def _meet(folder: str, name: str, rank: int, ranks: int, patience: int = 2 * _SLOW) -> None:
    step("the wait for the other processes", patience)
    Path(folder, f"{name}-{rank}").touch()
    while not all(Path(folder, f"{name}-{other}").exists() for other in range(ranks)):
        time.sleep(0.02)


def _pattern(size: int, seed: int) -> "torch.Tensor":
    import torch

    return torch.randint(1, 256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def _compare(arrived: "torch.Tensor", sent: "torch.Tensor") -> dict[str, str]:
    wrong = int((arrived.cpu() != sent).sum())
    if wrong:
        return {"status": "fail", "detail": f"{wrong} of {sent.numel()} values arrived wrong"}
    return {"status": "pass"}
