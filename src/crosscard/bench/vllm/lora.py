"""The trainer of `crosscard bench --vllm --lora`: a PEFT model, and the ways to get each step of it into the server."""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch

import crosscard
from crosscard.bench.rig import Sample, Sync, synchronize
from crosscard.bench.rows import Row, Task
from crosscard.bench.vllm.command import LEARNING_RATE, RANK
from crosscard.bench.vllm.extension import sum_of_bits
from crosscard.bench.vllm.methods import Routes
from crosscard.bench.vllm.model import config_for

_SCALE = 2


class LoraRig:
    """Each step moves the adapter as Adam would: every value by about the learning rate."""

    def __init__(self, task: Task, device: torch.device, rank: int) -> None:
        self._timeout, self._device, self._routes = task.timeout, device, Routes(task.timeout)
        self._model = _model(task.nbytes, device)
        self._adapter = {name: each.data for name, each in self._model.named_parameters() if each.requires_grad}

    def prepare(self, row: Row) -> None:
        if row.needs_slot:  # the server's base is random, and the first sync puts that right
            with crosscard.VLLMSync(self._routes.url, timeout=self._timeout, lora="adapter", check=None) as first:
                first.send(self._model)

    @contextlib.contextmanager
    def opened(self, row: Row) -> Iterator[Sync]:
        if row.method == "file":
            with tempfile.TemporaryDirectory(prefix="crosscard-", dir="/dev/shm") as folder:
                yield self._through_files(folder)
            return
        options: dict[str, Any] = {"lora": "adapter" if row.needs_slot else "merge"}
        weights = self._model
        if row.method == "dense":  # of weights that are at hand, so that this baseline pays for no merge
            options["delta"] = False
            held = self._model.get_base_model().state_dict()
            weights = {name.replace(".base_layer", ""): each for name, each in held.items() if "lora_" not in name}
        with crosscard.VLLMSync(self._routes.url, timeout=self._timeout, check=None, **options) as sync:
            yield lambda sample: sample.note(sync.send(weights))

    @contextlib.contextmanager
    def step(self, row: Row, version: int, sample: Sample) -> Iterator[None]:
        for tensor in self._adapter.values():
            tensor.add_(torch.randn_like(tensor).sign_(), alpha=LEARNING_RATE)
        synchronize(self._device)
        time.sleep(row.idle_seconds)
        yield
        if row.needs_slot:
            held = self._routes.call("bench_adapter")
            scaled = (each * (_SCALE if "lora_B" in name else 1) for name, each in self._adapter.items())
            if held["sum"] != sum_of_bits(each.to(getattr(torch, held["dtype"])) for each in scaled):
                raise crosscard.ChecksumError(f"Row {row.key!r} left the server with a wrong adapter.")
        elif sample.report is None or sample.report.verified != "weights":
            raise crosscard.ChecksumError(f"Row {row.key!r} could not verify the server's live weights.")

    def _through_files(self, folder: str) -> Sync:
        """Each version has a name of its own, which spares it a pause, and a reset of the prefix cache."""
        versions = itertools.count()

        def load(_: Sample) -> None:
            self._model.save_pretrained(folder, save_embedding_layers=False)
            self._routes.post("/v1/load_lora_adapter", {"lora_name": f"step-{next(versions)}", "lora_path": folder})

        return load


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
