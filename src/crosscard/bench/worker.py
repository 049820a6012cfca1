"""One process of a benchmark. Rank 0 is the trainer, and adds a line of JSON to a file as each row ends."""

import contextlib
import gc
import itertools
import os
import statistics
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from pkgutil import resolve_name

import msgspec
import psutil
import torch
import torch.distributed as dist

from crosscard import UsageError
from crosscard.bench.rig import OwnLoop, Rig, Sample
from crosscard.bench.rows import Result, Row, Task
from crosscard.bench.suites import SUITES
from crosscard.placement.layouts import OFFSET

_WARM_UPS = 3  # dense, then the snapshot, then the first delta


def main(task: Task, rank: int) -> None:
    device = torch.device("cpu")
    if task.device != "cpu":  # where every card shows, `run` names ours as it would a server's
        device = torch.device(task.device, int(os.environ.get(OFFSET, 0)))
        torch.accelerator.set_device_index(device)
    rig, versions = resolve_name(SUITES[task.suite].rig)(task, device, rank), itertools.count()
    for row in task.rows:
        try:
            if isinstance(rig, OwnLoop):
                result = rig.measure(row)
            else:
                result = _measure(rig, row, itertools.islice(versions, _WARM_UPS + task.repeats), device)
        except UsageError as error:  # every rank is refused alike, so the next row can run
            result = Result(row.key, row.label, error=str(error))
        if rank == 0:
            with Path(task.folder, "results").open("ab") as results:
                results.write(msgspec.json.encode(result) + b"\n")
    if dist.is_initialized():
        dist.destroy_process_group()


def _measure(rig: Rig, row: Row, versions: Iterable[int], device: torch.device) -> Result:
    rig.prepare(row)
    samples, memory = [], _Memory(device)
    with rig.opened(row) as sync:
        for version in versions:
            samples.append(sample := Sample())
            with rig.step(row, version, sample), memory.watching():
                started = time.perf_counter()
                sync(sample)
                sample.seconds = time.perf_counter() - started
    samples = samples[_WARM_UPS:]
    median = sorted(samples, key=lambda sample: sample.seconds)[len(samples) // 2]
    result = Result(row.key, row.label, median.seconds, [sample.seconds for sample in samples], median.report)
    for part in "pause_seconds", "held_seconds", "stall_seconds":
        if known := [seconds for sample in samples if (seconds := getattr(sample, part)) is not None]:
            setattr(result, part, statistics.median_high(known))
    result.extra_host_bytes, result.extra_card_bytes = memory.most()
    if (report := median.report) and report.mode == "delta" and report.changed:
        result.bytes_per_change = report.wire_bytes / (report.changed * report.dense_bytes / 2)
    return result


class _Memory:
    """Memory above what the row began with: the card's peak in a sync, and the most resident on the host after one."""

    def __init__(self, device: torch.device) -> None:
        self._card = None if device.type == "cpu" else torch.get_device_module(device.type)
        gc.collect()
        if self._card:
            self._card.empty_cache()
        self._before = self._most = self._now("memory_allocated")

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if self._card:
            self._card.reset_peak_memory_stats()
        yield
        self._most = torch.maximum(self._most, self._now("max_memory_allocated"))

    def most(self) -> list[int]:
        """The host's and the card's, of whichever rank took the most."""
        extra = self._most - self._before
        if dist.is_initialized():
            dist.all_reduce(extra, dist.ReduceOp.MAX)
        return extra.tolist()

    def _now(self, gauge: str) -> torch.Tensor:
        return torch.tensor([psutil.Process().memory_info().rss, getattr(self._card, gauge)() if self._card else 0])


if __name__ == "__main__":
    main(msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=Task), int(sys.argv[2]))
