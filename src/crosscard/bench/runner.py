"""Places the benchmark's processes on cards, and collects their results."""

import contextlib
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from crosscard.bench.rows import BASELINE, Result, Results, Row, Task, shared_file
from crosscard.cards import Inventory, apply_changes, inventory_for
from crosscard.errors import CrosscardError, DeadlineError, UsageError


def find_cards(device: str) -> Inventory | None:
    """The cards that `--device` means, or None for the CPU."""
    if device not in ("auto", "xpu", "cuda", "cpu"):
        raise UsageError(f"--device is {device!r}. Choose auto, xpu, cuda or cpu.")
    inventory = inventory_for(device)
    if inventory and not inventory.visible:
        raise UsageError(f"No {inventory.device} card is visible. Run `crosscard doctor`, or pass --device cpu.")
    return inventory


def hardware_names(inventory: Inventory | None, cards: Sequence[int]) -> list[str]:
    if inventory is None:
        return [f"{len(os.sched_getaffinity(0))} CPU cores"]
    return [inventory.visible[index].name for index in sorted(set(cards))]


@dataclass(frozen=True)
class Bench:
    """Times rows between a sending process and its receivers."""

    inventory: Inventory | None
    """None for the CPU."""
    nbytes: float
    receivers: int
    repeats: int
    timeout: float

    def run(self, rows: Sequence[Row], starting: Callable[[Row], None]) -> Results:
        """Each process sees one card, as under layout `mask`. A card's own collective needs all, so it runs apart."""
        masked = [row for row in rows if row.transport not in ("xccl", "nccl")]
        results = self._run_together(masked, starting, masked=True)
        for row in rows:
            if row not in masked:
                try:
                    results.rows += self._run_together([row], starting, masked=False).rows
                except CrosscardError as error:
                    results.rows.append(Result(row.key, row.label, error=str(error)))
        order = [row.key for row in rows]
        results.rows.sort(key=lambda result: order.index(result.key))
        baseline = next((result.seconds for result in results.rows if result.key == BASELINE), None)
        for result in results.rows:
            result.against_gloo = baseline / result.seconds if baseline and result.seconds else None
        results.hardware = hardware_names(self.inventory, self._cards())
        return results

    def _cards(self) -> list[int]:
        count = len(self.inventory.together) if self.inventory else 1
        return [0, *(1 + rank % (count - 1) if count > 1 else 0 for rank in range(self.receivers))]

    def _run_together(self, rows: list[Row], starting: Callable[[Row], None], masked: bool) -> Results:
        with tempfile.TemporaryDirectory(prefix="crosscard-") as folder, contextlib.ExitStack() as stack:
            stack.callback(shared_file(Path(folder)).unlink, missing_ok=True)
            workers = []
            for rank, card in enumerate(self._cards()):
                device, changes = "cpu", {}
                if self.inventory:
                    device = f"{self.inventory.device}:{0 if masked else card}"
                    changes = self.inventory.show([card]) if masked else {}
                task = Task(rank, self.receivers + 1, device, self.nbytes, rows, self.repeats, self.timeout, folder)
                workers.append(stack.enter_context(_worker(task, changes)))
            lines: queue.Queue[bytes] = queue.Queue()
            threading.Thread(target=lambda: list(map(lines.put, workers[0].stdout or ())), daemon=True).start()
            results = msgspec.json.decode(self._next(lines, workers, folder), type=Results)
            for row in rows:
                starting(row)
                results.rows.append(msgspec.json.decode(self._next(lines, workers, folder), type=Result))
            return results

    def _next(self, lines: queue.Queue[bytes], workers: Sequence[subprocess.Popen[bytes]], folder: str) -> bytes:
        patience = self.timeout * (self.repeats + 3)
        for _ in range(int(patience * 10) + 1):
            with contextlib.suppress(queue.Empty):
                if (line := lines.get(timeout=0.1)).startswith(b"{"):  # drivers print to stdout too
                    return line
            if failed := [rank for rank, worker in enumerate(workers) if worker.poll()]:
                logs = (Path(folder, f"{rank}.log").read_text(errors="replace").splitlines() for rank in failed)
                ends = [f"Process {rank}: " + "\n".join(log[-12:]) for rank, log in zip(failed, logs, strict=True)]
                raise CrosscardError("\n".join(["The benchmark failed. Try a smaller --size, or run doctor.", *ends]))
        raise DeadlineError(f"A row took more than {patience:g} s. Raise --timeout, or lower --size.")


@contextlib.contextmanager
def _worker(task: Task, changes: Mapping[str, str | None]) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "crosscard.bench.worker", msgspec.json.encode(task).decode()]
    env = apply_changes(os.environ, {**changes, "GLOO_SOCKET_IFNAME": "lo"})
    with open(f"{task.folder}/{task.rank}.log", "wb") as log:
        worker = subprocess.Popen(command, env=env, stdout=log if task.rank else subprocess.PIPE, stderr=log)
    try:
        yield worker
    finally:
        worker.kill()
        worker.wait(task.timeout)
