"""The trainer of `crosscard bench --vllm --lora`: a PEFT model, and the ways to get each step of it into the server."""

import contextlib
import gc
import itertools
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import psutil
import torch

import crosscard
from crosscard.bench.methods import synchronize
from crosscard.bench.vllm.extension import sum_of_bits
from crosscard.bench.vllm.methods import Routes, Synced
from crosscard.bench.vllm.model import config_for
from crosscard.bench.vllm.rows import LEARNING_RATE, RANK, Result, Row, Task
from crosscard.errors import ChecksumError

_WARM_UPS = 3
_SETTLING_SECONDS = 0.05
_SCALE = 2


def main(task: Task) -> None:
    device = torch.device(task.device)
    model = _model(task.nbytes, device)
    routes = Routes(os.environ["CROSSCARD_SERVER_URL"], task.timeout, scheduler_sleeps=False)
    for row in task.rows:
        result = _measure(row, model, routes, task, device)
        with Path(task.folder, "results").open("ab") as results:
            results.write(msgspec.json.encode(result) + b"\n")


def _model(nbytes: float, device: torch.device) -> Any:
    """A bf16 base, and a float32 adapter that is some way into its training."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    with device:
        base = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config_for(nbytes)), dtype=torch.bfloat16)
        model = get_peft_model(base, LoraConfig(r=RANK, lora_alpha=_SCALE * RANK, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=100 * LEARNING_RATE)
    return model


def _measure(row: Row, model: Any, routes: Routes, task: Task, device: torch.device) -> Result:
    adapter = {name: each.data for name, each in model.named_parameters() if each.requires_grad}
    if row.needs_slot:  # the server's base is random, and the first sync puts that right
        with crosscard.VLLMSync(routes.url, timeout=task.timeout, lora="adapter", check=None) as first:
            first.send(model)
    timed, memory = [], _Memory(device)
    with _opened(row, model, routes, task) as sync:
        for _ in range(_WARM_UPS + task.repeats):
            for tensor in adapter.values():  # Adam moves each value by about the learning rate
                tensor.add_(torch.randn_like(tensor).sign_(), alpha=LEARNING_RATE)
            synchronize(device)
            time.sleep(_SETTLING_SECONDS)
            with memory.watching():
                started = time.perf_counter()
                synced = sync()
                timed.append((time.perf_counter() - started, synced))
            if row.needs_slot:
                held = routes.call("bench_adapter")
                scaled = (each * (_SCALE if "lora_B" in name else 1) for name, each in adapter.items())
                if held["sum"] != sum_of_bits(each.to(getattr(torch, held["dtype"])) for each in scaled):
                    raise ChecksumError(f"Row {row.key!r} left the server with a wrong adapter.")
            elif synced.report is None or synced.report.verified != "weights":
                raise ChecksumError(f"Row {row.key!r} could not verify the server's live weights.")
    timed = timed[_WARM_UPS:]
    seconds, median = sorted(timed, key=lambda sample: sample[0])[len(timed) // 2]
    pause = statistics.median_high(synced.pause_seconds for _, synced in timed)
    samples = [sample for sample, _ in timed]
    return Result(row.key, row.label, seconds, pause, samples, report=median.report, extra_bytes=memory.extra)


@contextlib.contextmanager
def _opened(row: Row, model: Any, routes: Routes, task: Task) -> Iterator[Callable[[], Synced]]:
    if row.method == "file":
        with _through_files(model, routes) as load:
            yield load
        return
    options: dict[str, Any] = {"lora": "adapter" if row.needs_slot else "merge"}
    weights = model
    if row.method == "dense":  # of weights that are at hand, so that this baseline pays for no merge
        options["delta"] = False
        held = model.get_base_model().state_dict()
        weights = {name.replace(".base_layer", ""): each for name, each in held.items() if "lora_" not in name}
    with crosscard.VLLMSync(routes.url, timeout=task.timeout, check=None, **options) as sync:

        def send() -> Synced:
            report = sync.send(weights)
            return Synced(report.pause_seconds or 0.0, report)

        yield send


@contextlib.contextmanager
def _through_files(model: Any, routes: Routes) -> Iterator[Callable[[], Synced]]:
    """Each version has a name of its own, which spares it a pause, and a reset of the prefix cache."""
    folder, versions = tempfile.mkdtemp(prefix="crosscard-", dir="/dev/shm"), itertools.count()

    def load() -> Synced:
        model.save_pretrained(folder, save_embedding_layers=False)
        routes.send("/v1/load_lora_adapter", {"lora_name": f"step-{next(versions)}", "lora_path": folder})
        return Synced(0.0)

    try:
        yield load
    finally:
        shutil.rmtree(folder)


class _Memory:
    """The most that a sync holds beyond the model: a card's peak during it, or on the CPU what is resident after it."""

    def __init__(self, device: torch.device) -> None:
        self._card = None if device.type == "cpu" else torch.get_device_module(device.type)
        gc.collect()
        self._before = self._card.memory_allocated() if self._card else psutil.Process().memory_info().rss
        self.extra = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if self._card:
            self._card.reset_peak_memory_stats()
        yield
        used = self._card.max_memory_allocated() if self._card else psutil.Process().memory_info().rss
        self.extra = max(self.extra, used - self._before)


if __name__ == "__main__":
    main(msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=Task))
