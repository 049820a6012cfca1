"""Starts the benchmark's server and trainer through `crosscard run`, and collects their results."""

import json
import math
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import msgspec

from crosscard.bench.runner import hardware_names
from crosscard.bench.vllm import model
from crosscard.bench.vllm.rows import RANK, REQUESTS, Result, Results, Row, Task, compare, vllm_release
from crosscard.cards import Inventory
from crosscard.errors import CrosscardError, DeadlineError
from crosscard.placement.server import BENCH_EXTENSION

_STARTUP_SECONDS = 1800
_EXTENSION = "crosscard.bench.vllm.extension.BenchWorker"


@dataclass(frozen=True)
class ServerBench:
    """Times rows between a trainer and a vLLM server that it starts."""

    inventory: Inventory | None
    """None for the CPU."""
    nbytes: float
    repeats: int
    timeout: float
    server_flags: Sequence[str]
    lora: bool = False
    """Whether the trainer has a PEFT model."""

    def run(self, rows: list[Row], progress: Callable[[str], None]) -> Results:
        """A server has one weight-transfer backend, so the `ipc` rows get a second, on the trainer's card."""
        server_card = 1 if self.inventory and len(self.inventory.visible) > 1 else 0
        results: list[Result] = []
        with tempfile.TemporaryDirectory(prefix="crosscard-") as name:
            folder = Path(name)
            (folder / "config.json").write_text(json.dumps(model.config_for(self.nbytes)))
            for ipc in False, True:
                if some := [row for row in rows if (row.method == "ipc") == ipc]:
                    progress(f"Starting vLLM for {', '.join(row.key for row in some)}")
                    results += self._run_rows(some, folder, ipc, 0 if ipc else server_card, progress)
        compare(rows, results)
        shapes = [shape for group in model.groups_for(self.nbytes) for shape in group.values()]
        hardware = hardware_names(self.inventory, [0, server_card])
        versions, nbytes = (version("torch"), version("vllm")), 2 * sum(map(math.prod, shapes))
        return Results(self._device, hardware, *versions, list(self.server_flags), nbytes, len(shapes), results)

    @property
    def _device(self) -> str:
        return self.inventory.device if self.inventory else "cpu"

    def _run_rows(
        self, rows: list[Row], folder: Path, ipc: bool, card: int, progress: Callable[[str], None]
    ) -> list[Result]:
        task = Task(self._device, self.nbytes, rows, self.repeats, self.timeout, str(folder))
        (folder / "task").write_bytes(msgspec.json.encode(task))
        (folder / "results").write_bytes(b"")
        program = "crosscard.bench.vllm.lora" if self.lora else "crosscard.bench.vllm.trainer"
        trainer = [sys.executable, "-m", program, str(folder / "task")]
        command = [sys.executable, "-m", "crosscard", "run", "--device", self._device, "--no-probe", "--share-cards"]
        command += ["--trainer", shlex.join(trainer), "--trainer-cards", "0", "--server-cards", str(card)]
        server = self._server(ipc, slots=any(row.needs_slot for row in rows))
        command += ["--server", shlex.join(server), "--startup-timeout", str(_STARTUP_SECONDS)]
        quiet = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        environment = {name: value for name, value in os.environ.items() if name != "CROSSCARD_ADDRESS"} | quiet
        with (folder / "log").open("wb") as log:
            run = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT)
        try:
            return self._collect(run, len(rows), folder, progress)
        finally:
            run.terminate()
            run.wait(self.timeout)

    def _server(self, ipc: bool, slots: bool) -> list[str]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        # The model's path is part of the key of vLLM's compile cache, so it must not name the temporary folder.
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", "./", "--port", str(port)]
        extension = _EXTENSION if vllm_release() >= (0, 22) else BENCH_EXTENSION
        command += ["--load-format", "dummy", "--skip-tokenizer-init", "--worker-extension-cls", extension]
        # A cache of a fixed size leaves the rest of a shared card to the trainer.
        command += ["--max-num-seqs", str(REQUESTS), "--kv-cache-memory-bytes", "1G", "--gpu-memory-utilization", "0.1"]
        if ipc:  # its handles travel pickled
            backend = ["--weight-transfer-config", '{"backend": "ipc"}']
            command = ["env", "VLLM_ALLOW_INSECURE_SERIALIZATION=1", *command, *backend]
        if slots:
            lora = ["--enable-lora", "--max-lora-rank", str(RANK)]
            command = ["env", "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1", *command, *lora]
        return [*command, *self.server_flags]

    def _collect(
        self, run: subprocess.Popen[bytes], count: int, folder: Path, progress: Callable[[str], None]
    ) -> list[Result]:
        results: list[Result] = []
        patience = self.timeout * (self.repeats + 3)
        deadline = time.monotonic() + _STARTUP_SECONDS + patience
        while len(results) < count:
            time.sleep(0.25)
            ended = run.poll() is not None
            for line in (folder / "results").read_bytes().split(b"\n")[len(results) : -1]:
                results.append(msgspec.json.decode(line, type=Result))
                progress(f"{results[-1].label}: {results[-1].seconds * 1e3:,.1f} ms")
                deadline = time.monotonic() + patience
            if ended and len(results) < count:
                last = (folder / "log").read_text(errors="replace").splitlines()[-80:]
                raise CrosscardError("\n".join([*last, "The benchmark failed. Try a smaller --size, or run doctor."]))
            if time.monotonic() > deadline:
                raise DeadlineError(f"A row took more than {patience:g} s. Raise --timeout, or lower --size.")
        return results
