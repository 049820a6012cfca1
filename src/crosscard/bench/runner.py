"""Starts a benchmark's processes through `crosscard run`, and collects their results."""

import json
import math
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import msgspec

from crosscard import CrosscardError, DeadlineError, UsageError
from crosscard.bench.grpo import command as grpo
from crosscard.bench.grpo import model as grpo_model
from crosscard.bench.grpo.tokenizer import save_tokenizer
from crosscard.bench.rows import Result, Results, Row, Task, compare, shared_file
from crosscard.bench.suites import SUITES
from crosscard.bench.vllm.command import server_command
from crosscard.bench.vllm.model import config_for
from crosscard.cards import Inventory, apply_changes, inventory_for

_STARTUP_SECONDS = 1800
# All stays on this host, and vLLM's own client, which is a baseline, sends no key.
_CHANGES = {"GLOO_SOCKET_IFNAME": "lo", "CROSSCARD_ADDRESS": None, "VLLM_API_KEY": None}
_CHANGES |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_HOST_IP": "127.0.0.1"}


def find_cards(device: str) -> Inventory | None:
    """The cards that `--device` means, or None for the CPU."""
    if device not in ("auto", "xpu", "cuda", "cpu"):
        raise UsageError(f"--device is {device!r}. Choose auto, xpu, cuda or cpu.")
    inventory = inventory_for(device)
    if inventory and not inventory.visible:
        raise UsageError(f"No {inventory.device} card is visible. Run `crosscard doctor`, or pass --device cpu.")
    return inventory


@dataclass(frozen=True)
class Bench:
    """Times a task's rows between a trainer and its receivers. `inventory` is None for the CPU."""

    task: Task
    inventory: Inventory | None
    server_flags: list[str]

    def run(self, progress: Callable[[str], None]) -> Results:
        task, suite = self.task, SUITES[self.task.suite]
        done: dict[str, Result] = {}
        for launch in dict.fromkeys(row.launch for row in task.rows):
            rows, first = [row for row in task.rows if row.launch == launch], not done
            progress(f"Starting {'vLLM' if suite.served else 'processes'} for {', '.join(row.key for row in rows)}")
            try:
                for result in self._results(rows, done):
                    done[result.key] = result
                    progress(f"[{len(done)}/{len(task.rows)}] {result.label}")
            except CrosscardError as error:
                if first:  # a later failure must not cost what has been measured
                    raise
                done = {row.key: Result(row.key, row.label, error=str(error)) for row in rows} | done
        results = [done[row.key] for row in task.rows]
        compare(task.rows, results)
        sizes = [2 * math.prod(shape) for group in suite.shapes(task.nbytes) for shape in group.values()]
        hardware = [f"{len(os.sched_getaffinity(0))} CPU cores"]
        if self.inventory:
            hardware = [self.inventory.visible[index].name for index in sorted({0, *self._receivers_cards()})]
        if task.suite == "grpo" and self.inventory and len(hardware) == 1:
            hardware = [f"one {hardware[0]}, which the roles share"]
        elif task.suite == "grpo" and not self.inventory:
            trainer, server = grpo.cores_of_roles()
            hardware[0] += ", which the roles share" if trainer == server else f", {len(server)} for each role"
        served = task.receivers, version("vllm") if suite.served else None, self.server_flags, task.lora
        return Results(task.suite, task.device, hardware, version("torch"), sum(sizes), len(sizes), results, *served)

    def command(self, rows: list[Row], folder: Path) -> list[str]:
        """Each process sees one card, but a card's own collective needs all, and `ipc` the trainer's."""
        launch, worker = rows[0].launch, [sys.executable, "-m", "crosscard.bench.worker", str(folder / "task")]
        command = [sys.executable, "-m", "crosscard", "run", "--device", self.task.device, "--no-probe"]
        command += ["--share-cards", "--restarts", "0", "--startup-timeout", str(_STARTUP_SECONDS)]
        command += ["--layout", "index"] if launch == "all-cards" else []
        trainer, *receivers = self._roles(rows, worker)
        command += ["--trainer", shlex.join(trainer), "--trainer-cards", "0"]
        for receiver, card in zip(receivers, self._receivers_cards(), strict=False):
            command += ["--server", shlex.join(receiver), "--server-cards", str(0 if launch == "ipc" else card)]
        return command

    def _roles(self, rows: list[Row], worker: list[str]) -> list[list[str]]:
        """The trainer's command, and each receiver's."""
        task, trainer = self.task, [*worker, "0"]
        if not SUITES[task.suite].served:
            return [[*worker, str(rank)] for rank in range(1 + task.receivers)]
        if task.suite != "grpo":
            card = self.inventory.visible[self._receivers_cards()[0]] if self.inventory else None
            return [trainer, [*server_command(rows, card.memory_bytes if card else None), *self.server_flags]]
        roles, cores = [trainer, [*grpo.server_command(task), *self.server_flags]], [*grpo.cores_of_roles()]
        if rows[0].launch == "colocated":
            roles, cores = [trainer], [sorted({*cores[0], *cores[1]})]
        return roles if self.inventory else list(map(grpo.pinned, roles, cores))

    def _receivers_cards(self) -> list[int]:
        others = len(self.inventory.together) - 1 if self.inventory else 0
        return [1 + rank % others if others else 0 for rank in range(self.task.receivers)]

    def _results(self, rows: list[Row], done: dict[str, Result]) -> Iterator[Result]:
        with tempfile.TemporaryDirectory(prefix="crosscard-") as name:
            folder = Path(name)
            steps = ((row.balance, done[row.key].step) for row in self.task.rows if row.key in done)
            found = [(balance, step.completion_tokens) for balance, step in steps if step]
            task = msgspec.structs.replace(
                self.task, rows=rows, folder=name, server_flags=self.server_flags, completions=found
            )
            (folder / "task").write_bytes(msgspec.json.encode(task))
            config = (grpo_model.config_for if task.suite == "grpo" else config_for)(task.nbytes)
            (folder / "config.json").write_text(json.dumps(config))
            if task.suite == "grpo":
                save_tokenizer(folder, config["vocab_size"])
            if rows[0].launch == "sparse-disk":
                from crosscard.bench.vllm.methods import save_checkpoint

                save_checkpoint(task.nbytes, folder)
            (folder / "results").touch()
            command, env = self.command(rows, folder), apply_changes(os.environ, _CHANGES)
            with (folder / "log").open("wb") as log:
                run = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=subprocess.STDOUT)
            try:
                yield from self._collect(run, len(rows), folder)
            finally:
                run.terminate()
                run.wait(self.task.timeout + 60)
                shared_file(folder).unlink(missing_ok=True)

    def _collect(self, run: subprocess.Popen[bytes], count: int, folder: Path) -> Iterator[Result]:
        patience, seen = self.task.timeout * (self.task.repeats + 3), 0
        deadline = time.monotonic() + patience + (_STARTUP_SECONDS if SUITES[self.task.suite].served else 0)
        while seen < count:
            time.sleep(0.25)
            ended = run.poll() is not None
            for line in (folder / "results").read_bytes().split(b"\n")[seen:-1]:
                yield msgspec.json.decode(line, type=Result)
                seen, deadline = seen + 1, time.monotonic() + patience
            if ended and seen < count:
                last = (folder / "log").read_text(errors="replace").splitlines()[-80:]
                raise CrosscardError("\n".join([*last, "The benchmark failed. Try a smaller --size, or run doctor."]))
            if time.monotonic() > deadline:
                raise DeadlineError(f"A row took more than {patience:g} s. Raise --timeout, or lower --size.")
