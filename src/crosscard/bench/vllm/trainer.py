"""The benchmark's trainer, which `crosscard run` starts. It adds a line of JSON to a file as each row ends."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import msgspec
import torch

from crosscard.bench.methods import synchronize
from crosscard.bench.vllm.methods import Routes, opened
from crosscard.bench.vllm.model import groups_for
from crosscard.bench.vllm.rows import Result, Row, Task, vllm_release
from crosscard.bench.weights import Weights
from crosscard.errors import ChecksumError

_WARM_UPS = 3  # dense, then the snapshot, then the first delta
_SETTLING_SECONDS = 0.05


def main(task: Task) -> None:
    weights = Weights(task.nbytes, torch.device(task.device), fused=False, groups=groups_for(task.nbytes))
    routes = Routes(os.environ["CROSSCARD_SERVER_URL"], task.timeout, scheduler_sleeps=vllm_release() >= (0, 22))
    version = 0
    for row in task.rows:
        result = _measure(row, weights, routes, task, range(version, version := version + _WARM_UPS + task.repeats))
        with Path(task.folder, "results").open("ab") as results:
            results.write(msgspec.json.encode(result) + b"\n")


def _measure(row: Row, weights: Weights, routes: Routes, task: Task, versions: range) -> Result:
    weights.choose_share(row.share)
    timed = []
    stalls: list[float] = []
    with opened(row, weights, routes, task) as sync, _Load(routes.url, task.timeout) as load:
        for version in versions:
            weights.become(version)
            synchronize(weights.device)
            with load.running(stalls) if row.busy else contextlib.nullcontext():
                time.sleep(_SETTLING_SECONDS)
                started = time.perf_counter()
                synced = sync()
                timed.append((time.perf_counter() - started, synced))
            if not routes.call("bench_holds", task.nbytes, row.share, version)["equal"]:
                raise ChecksumError(f"Row {row.key!r} left the server with wrong weights at version {version}.")
    timed = timed[_WARM_UPS:]
    seconds, median = sorted(timed, key=lambda sample: sample[0])[len(timed) // 2]
    return Result(
        row.key,
        row.label,
        seconds,
        statistics.median_high(synced.pause_seconds for _, synced in timed),
        [sample for sample, _ in timed],
        statistics.median_high(stalls[_WARM_UPS:]) if row.busy else None,
        statistics.median_high(synced.held_seconds or 0.0 for _, synced in timed) if row.background else None,
        median.report,
    )


class _Load(subprocess.Popen[bytes]):
    """The process that keeps requests running. Each of its waits is bounded by its own socket's timeout."""

    def __init__(self, url: str, timeout: float) -> None:
        command = [sys.executable, "-m", "crosscard.bench.vllm.load", url, str(timeout)]
        super().__init__(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    @contextlib.contextmanager
    def running(self, stalls: list[float]) -> Iterator[None]:
        self._ask()
        started = time.monotonic()
        yield
        times = msgspec.json.decode(self._ask(), type=list[float])
        usual = statistics.median(after - before for before, after in pairwise(times) if after <= started)
        stalls.append(max(after - before for before, after in pairwise(times) if after > started) - usual)

    def _ask(self) -> bytes:
        assert self.stdin
        assert self.stdout
        self.stdin.write(b"\n")
        return self.stdout.readline()


if __name__ == "__main__":
    main(msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=Task))
