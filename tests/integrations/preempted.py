"""A rank of a trainer whose third step is signalled, and then fails. Arguments: the model, the output, the store."""

import os
import signal
import sys
import time

import torch
import transformers

from crosscard.integrations.trl import preemption
from tests.vllm import models


class Trainer(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        if self.state.global_step == 2:
            time.sleep(self.args.process_index)
            signal.raise_signal(signal.SIGTERM)
            raise ConnectionError("The judge has gone.")
        return super().compute_loss(*args, **kwargs)


torch.distributed.init_process_group("gloo", f"file://{sys.argv[3]}", world_size=2, rank=int(os.environ["RANK"]))
config = transformers.TrainingArguments(
    sys.argv[2], max_steps=9, use_cpu=True, ddp_backend="gloo", report_to="none", enable_jit_checkpoint=True
)
samples = [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}] * 64
trainer = Trainer(models.load(sys.argv[1]), config, train_dataset=samples)
preemption.save_on_failure(trainer)
trainer.train()
