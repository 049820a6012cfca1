"""Three steps of GRPO, in terms that every supported TRL shares.

Run as `lora|full|overlap MODEL FOLDER [--without-vllm]`.
"""

import json
from pathlib import Path

import crosscard
from tests.vllm.trl_trainers import folder, grpo, name

crosscard.enable_trl(overlap=name == "overlap")
options = {}
if name == "lora":
    from peft import LoraConfig

    options["peft_config"] = LoraConfig(r=4, lora_alpha=64, target_modules="all-linear")
trainer = grpo(**options)
trainer.train()
Path(folder, "logs.json").write_text(json.dumps(trainer.state.log_history))
(trainer.model.merge_and_unload() if options else trainer.model).save_pretrained(Path(folder, "trained"))
