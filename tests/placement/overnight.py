"""GRPO with LoRA, overlap and a judge. It resumes from its last checkpoint, and notes each step in a file.

Run as `MODEL FOLDER STEPS`.
"""

import json
import os
import sys
from pathlib import Path

import datasets
import peft
import transformers
import trl
import urllib3

import crosscard
from tests.vllm import models

crosscard.enable_trl(overlap=True)
model, folder, steps = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
noted, adapters = {}, {}


def judged(prompts, completions, **_):
    assert urllib3.request("GET", os.environ["CROSSCARD_SERVICE_URL"]).status == 200
    noted["prompt"] = prompts[0]
    return [float(len(each)) for each in completions]


class Trainer(trl.GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        adapters[self.state.global_step + 1] = self._adapter()
        batch = super()._generate_and_score_completions(inputs)
        noted["gaps"] = {version: self._gap(batch, adapters[version]) for version in list(adapters)[-3:]}
        return batch

    def _adapter(self):
        return {name: each.detach().clone() for name, each in self.model.named_parameters() if each.requires_grad}

    def _gap(self, batch, adapter):
        """How far the first sample's log-probabilities are from those under this adapter."""
        now, length = self._adapter(), int(batch["completion_mask"][0].sum())
        tokens = batch["prompt_ids"][0][batch["prompt_mask"][0] > 0].tolist()
        tokens += batch["completion_ids"][0, :length].tolist()
        self.model.load_state_dict(adapter, strict=False)
        own = models.logprobs(self.model, tokens)[-length:]
        self.model.load_state_dict(now, strict=False)
        return float((own - batch["sampling_per_token_logps"][0, :length]).abs().max())


class Note(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        noted["version"] = trainer._logs["extra"]["crosscard/version"][-1]
        with (folder / "steps").open("a") as file:
            print(json.dumps(noted | {"step": state.global_step}), file=file)


config = trl.GRPOConfig(
    str(folder),
    max_steps=steps,
    learning_rate=1e-3,
    lr_scheduler_type="constant",
    per_device_train_batch_size=4,
    num_generations=4,
    max_completion_length=8,
    shuffle_dataset=False,
    use_cpu=True,
    bf16=False,
    use_vllm=True,
    vllm_mode="server",
    report_to="none",
    enable_jit_checkpoint=True,
    save_strategy="no",
)
prompts = datasets.Dataset.from_dict({"prompt": [f"Count from {number}:" for number in range(7)]})
lora = peft.LoraConfig(r=4, lora_alpha=32, target_modules="all-linear")
trainer = Trainer(model, judged, config, prompts, callbacks=[Note()], peft_config=lora)
trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
