"""One process of the benchmark. Rank 0 prints a line of JSON as each row ends."""

import gc
import sys
import time
from datetime import timedelta
from pathlib import Path

import msgspec
import psutil
import torch
import torch.distributed as dist

from crosscard.bench.methods import opened, synchronize
from crosscard.bench.rows import Result, Results, Row, Task
from crosscard.bench.weights import Weights
from crosscard.errors import ChecksumError, UsageError


def main(task: Task) -> None:
    device = torch.device(task.device)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    torch.set_num_threads(max(1, torch.get_num_threads() // task.ranks))  # the ranks share the cores
    store, timeout = f"file://{task.folder}/store", timedelta(seconds=task.timeout)
    dist.init_process_group("gloo", store, timeout, world_size=task.ranks, rank=task.rank)
    weights = Weights(task.nbytes, device, fused=task.rank > 0)
    _emit(Results(device.type, [], str(torch.__version__), weights.nbytes, len(weights.tensors), task.ranks - 1, []))
    for row in task.rows:
        try:
            _emit(_measure(row, weights, task))
        except UsageError as error:  # every rank is refused alike, so the next row can run
            _emit(Result(row.key, row.label, error=str(error)))
    dist.destroy_process_group()


def _measure(row: Row, weights: Weights, task: Task) -> Result:
    weights.choose_share(row.share)
    weights.clear()
    warm_ups = 3 if row.delta else 1  # dense, then the snapshot, then the first delta
    timed = []
    memory = _Memory(weights.device)
    with opened(row, weights, Path(task.folder), task.timeout) as move:
        for version in range(warm_ups + task.repeats):
            if task.rank == 0:
                weights.become(version)
            synchronize(weights.device)
            dist.barrier()
            started = time.perf_counter()
            report = move()
            timed.append((time.perf_counter() - started, report))
            memory.note()
            dist.barrier()  # a check must not compete with a sync that is still being timed
            if task.rank and row.method not in ("link", "duplex") and not weights.equal(version):
                raise ChecksumError(f"Row {row.key!r} left the receiver with wrong weights at version {version}.")
            dist.barrier()
    extra = torch.tensor([memory.host, memory.card])
    dist.all_reduce(extra, dist.ReduceOp.MAX)
    timed = timed[warm_ups:]
    seconds, report = sorted(timed, key=lambda sample: sample[0])[len(timed) // 2]
    result = Result(row.key, row.label, seconds, [sample for sample, _ in timed], report=report)
    result.extra_host_bytes, result.extra_card_bytes = extra.tolist()
    if report and report.mode == "delta" and report.changed:
        result.bytes_per_change = report.wire_bytes / (report.changed * report.dense_bytes / 2)
    return result


class _Memory:
    """Memory above what the row began with: the card's peak, and the most resident on the host after a sync."""

    def __init__(self, device: torch.device) -> None:
        self._card = None if device.type == "cpu" else torch.get_device_module(device.type)
        gc.collect()
        self.host = self.card = 0
        if self._card:
            self._card.empty_cache()
            self._card.reset_peak_memory_stats()
            self._card_before = self._card.memory_allocated()
        self._host_before = psutil.Process().memory_info().rss

    def note(self) -> None:
        self.host = max(self.host, psutil.Process().memory_info().rss - self._host_before)
        if self._card:
            self.card = self._card.max_memory_allocated() - self._card_before


def _emit(record: Result | Results) -> None:
    if dist.get_rank() == 0:
        print(msgspec.json.encode(record).decode(), flush=True)


if __name__ == "__main__":
    main(msgspec.json.decode(sys.argv[1], type=Task))
