"""The trainer of `crosscard bench --grpo`: TRL's own, on a model with random weights."""

import gc
import random
from itertools import islice, pairwise, product
from statistics import fmean
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

import crosscard
from crosscard.bench.grpo.command import batch_for, engine_flags
from crosscard.bench.grpo.recorder import Recorder
from crosscard.bench.grpo.tokenizer import words
from crosscard.bench.rows import Result, Row, Span, Step, Task
from crosscard.bench.vllm.command import LEARNING_RATE, RANK

_WARM_UPS, _TURN = 2, 5
"""Steps."""
_TRIALS, _CLOSE_ENOUGH = 3, 0.1
_AT_ONCE = 8
"""Samples in one forward pass."""


class Turn(NamedTuple):
    """The timed steps of one `train()`: the seconds of each, and what ran when."""

    samples: list[float]
    spans: dict[str, list[Span]]


class GrpoRig:
    """A sample's length is fixed, and so is the time to train on it. Its completion sets the time to generate."""

    def __init__(self, task: Task, device: torch.device, rank: int) -> None:
        self._task, self._device, self._batch = task, device, batch_for(task)
        self._lengths = dict(task.completions)
        self._even = self._batch.tokens / 8
        """The completion at which the two sides would be equal, by the last trial."""
        self._turns: dict[Row, list[Turn]] = {}
        self._colocated: Any = None

    def measure(self, row: Row) -> Result:
        """The rows of one balance take turns, so that a host whose speed drifts favours none."""
        if row.balance not in self._lengths:
            self._lengths[row.balance] = self._calibrate(row)
        length, repeats = self._lengths[row.balance], self._task.repeats
        if row not in self._turns:
            alike, turns = [each for each in self._task.rows if each.balance == row.balance], max(1, repeats // _TURN)
            for turn, each in product(range(turns), alike):
                self._turns.setdefault(each, []).append(self._train(each.method, length, (repeats + turn) // turns))
        samples = [seconds for turn in self._turns[row] for seconds in turn.samples]
        return Result(row.key, row.label, fmean(samples), samples, step=self._mean_step(length, self._turns[row]))

    def _mean_step(self, completion: int, turns: list[Turn]) -> Step:
        spans: dict[str, list[Span]] = {"generating": [], "training": [], "syncing": []}
        whole, batch, steps = 0.0, self._batch, sum(len(turn.samples) for turn in turns)
        for turn in turns:
            for name, each in spans.items():
                each += [(whole + start, whole + end) for start, end in turn.spans[name]]
            whole += sum(turn.samples)
        generating, training, syncing = (sum(end - start for start, end in each) for each in spans.values())
        seconds, busy = (generating / steps, training / steps, syncing / steps), (generating / whole, training / whole)
        return Step(batch.samples, batch.tokens - completion, completion, *seconds, *busy, spans)

    def _calibrate(self, row: Row) -> int:
        def length() -> int:
            return min(max(2, round(row.balance * self._even)), self._batch.tokens - 1)

        method = "colocated" if row.method == "colocated" else "in-turn"
        for _ in range(_TRIALS):
            tried = length()
            step = self._mean_step(tried, [self._train(method, tried, 2)])
            self._even = tried * step.training_seconds / step.generating_seconds
            if abs(length() / tried - 1) < _CLOSE_ENOUGH:
                break
        return length()

    def _train(self, method: str, completion: int, timed: int) -> Turn:
        from datasets import Dataset

        batch, overlapped = self._batch, method == "overlapped"
        steps = _WARM_UPS + timed + overlapped  # whose last step has nothing generating beside it
        known, chance = [f" {word}" for word in islice(words(), 200)], random.Random(0)
        prompts = ["".join(chance.choices(known, k=batch.tokens - completion)) for _ in range(steps * batch.prompts)]
        trainer = self._trainer(method, Dataset.from_dict({"prompt": prompts}))
        trainer.args.max_steps = steps
        trainer.max_completion_length = trainer.vllm_generation.max_completion_length = completion
        (recorder := Recorder(trainer)).train()
        logs = [each for each in trainer.state.log_history if "loss" in each][_WARM_UPS:]
        found = {
            (each["completions/mean_length"], each.get("crosscard/lag", 0), each["grad_norm"] > 0) for each in logs
        }
        if found != {expected := (completion, int(overlapped), True)}:
            raise crosscard.CrosscardError(f"The steps' length, lag and having a gradient are {found}, not {expected}.")
        ends = recorder.ends[_WARM_UPS - 1 :][: timed + 1]
        return Turn([after - before for before, after in pairwise(ends)], recorder.spans(ends[0], ends[-1]))

    def _trainer(self, method: str, prompts: Any) -> Any:
        if method != "colocated":
            gc.collect()  # the last trainer, and its model
            crosscard.enable_trl(overlap=method == "overlapped")
            return self._made("server", prompts)
        if self._colocated is None:  # a process has room for one vLLM
            self._colocated = self._made_with_vllm(prompts)
        self._colocated.train_dataset = prompts
        self._colocated.optimizer = self._colocated.lr_scheduler = None
        self._colocated._last_loaded_step = -1
        return self._colocated

    def _made_with_vllm(self, prompts: Any) -> Any:
        """TRL has no way to pass vLLM the flags that the server had."""
        try:
            from vllm import LLM, EngineArgs
            from vllm.utils.argparse_utils import FlexibleArgumentParser

            parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
            given, _ = parser.parse_known_args([*engine_flags(self._task), *self._task.server_flags])
            usual = vars(parser.parse_args([]))
            flags = {name: value for name, value in vars(given).items() if value != usual[name]}
            with patch("trl.generation.vllm_generation.LLM", lambda **options: LLM(**options | flags)):
                return self._made("colocate", prompts)
        except Exception as error:
            raise crosscard.UsageError(f"TRL could not start its own vLLM: {error!r:.300}") from error

    def _made(self, mode: str, prompts: Any) -> Any:
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
        from trl import GRPOConfig, GRPOTrainer

        task, batch, on_card, adapter = self._task, self._batch, self._device.type != "cpu", None
        torch.manual_seed(0)
        with self._device:
            dtype = torch.bfloat16 if on_card else torch.float32
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("./"), dtype=dtype)
        if task.lora:
            from peft import LoraConfig

            adapter = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
        tokenizer = AutoTokenizer.from_pretrained("./")
        config = GRPOConfig(
            output_dir=task.folder,
            use_vllm=True,
            vllm_mode=mode,
            vllm_server_timeout=task.timeout,
            generation_kwargs={"logit_bias": {tokenizer.eos_token_id: -100}},  # so that all are of one length
            num_generations=batch.generations,
            per_device_train_batch_size=min(batch.samples, _AT_ONCE),
            gradient_accumulation_steps=max(1, batch.samples // _AT_ONCE),
            learning_rate=LEARNING_RATE if task.lora else LEARNING_RATE / 10,
            lr_scheduler_type="constant",
            bf16=on_card,
            use_cpu=not on_card,
            gradient_checkpointing=on_card,
            logging_steps=1,
            disable_tqdm=True,
            save_strategy="no",
            report_to="none",
        )
        return GRPOTrainer(model, _reward, config, prompts, processing_class=tokenizer, peft_config=adapter)


def _reward(completions: list[str], **_: Any) -> list[float]:
    """The mean of a text's bytes, which differs within a group however short the texts are."""
    return [fmean(text.encode() or b" ") for text in completions]
