"""Trains a tiny model for three steps with one of TRL's trainers. Run as `NAME MODEL FOLDER`."""

import json
import sys
from pathlib import Path
from unittest import TestCase, mock

if "--without-vllm" in sys.argv:
    sys.modules["vllm"] = None  # to importlib, the same as not being installed

import pytest
import torch
import trl
from datasets import Dataset

import crosscard

crosscard.enable_trl(check="raise", exclude="v_head.*")
name, model, folder = sys.argv[1:4]
COMMON = {
    "output_dir": folder,
    "max_steps": 3,
    "learning_rate": 1e-3,
    "per_device_train_batch_size": 4,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
}
SERVER = {"use_vllm": True, "vllm_mode": "server"}
GROUPS = {"num_generations": 4, "max_completion_length": 8}
PROMPTS = [f"Count from {number}:" for number in range(32)]


def reward(completions, **_):
    return [float(len(str(completion))) for completion in completions]


def make(trainer, config, prompts=PROMPTS, **options):
    dataset = Dataset.from_dict({"prompt": prompts})
    return trainer(model=model, reward_funcs=reward, args=config, train_dataset=dataset, **options)


def grpo(**options):
    return make(trl.GRPOTrainer, trl.GRPOConfig(**COMMON, **SERVER, **GROUPS), **options)


def filtered():
    return make(trl.GRPOTrainer, trl.GRPOConfig(**COMMON, **SERVER, **GROUPS, top_p=0.9, top_k=512))


def sweep():
    """Trainers that a notebook makes in turn: one refused, one interrupted, and the one that is returned."""
    from peft import LoraConfig
    from transformers import TrainerCallback

    class Interrupt(TrainerCallback):
        def on_step_end(self, *_, **__):
            raise KeyboardInterrupt

    with mock.patch.dict("os.environ", VLLM_API_KEY=""), pytest.raises(crosscard.UsageError, match="needs an API key"):
        grpo()
    crosscard.enable_trl(lora="merge")
    with pytest.raises(crosscard.MismatchError, match="apart, and the server ties them"):
        grpo(peft_config=LoraConfig(r=4, target_modules=["embed_tokens", "q_proj"])).train()
    crosscard.enable_trl(lora="auto")
    other = trl.GRPOConfig(**COMMON, **SERVER, **GROUPS, top_k=2, model_init_kwargs={"rms_norm_eps": 0.1})
    with pytest.raises(crosscard.MismatchError, match=r"rms_norm_eps is 0\.1"):
        make(trl.GRPOTrainer, other).train()
    other.model_init_kwargs = None
    with TestCase().assertLogs("crosscard", "WARNING") as logged:
        make(trl.GRPOTrainer, other).train()
    assert any("--return-sampling-mask" in line for line in logged.output)
    assert sum("overlap=True) would have saved about" in line for line in logged.output) == 1
    sweep.interrupted = grpo(callbacks=[Interrupt()])
    with pytest.raises(KeyboardInterrupt):
        sweep.interrupted.train()
    trainer = grpo(peft_config=LoraConfig(r=4, lora_alpha=64, target_modules="all-linear"))
    trainer.model.base_model.model.v_head = torch.nn.Linear(2, 1).requires_grad_(False)
    return trainer


def rloo():
    return make(trl.RLOOTrainer, trl.RLOOConfig(**COMMON, **SERVER, **GROUPS))


def overlapped():
    """Each run twice, in turn and overlapped, over several epochs of three generation batches."""
    import threading

    from peft import LoraConfig
    from transformers import TrainerCallback

    def run(overlap, kind="GRPO", resume=None, callbacks=(), changes=None, **options):
        def recording(prompts, completions, trainer_state, **_):
            seen.append((trainer_state.global_step, prompts))
            return reward(completions)

        crosscard.enable_trl(overlap=overlap)
        seen, settings = [], COMMON | SERVER | GROUPS | {"learning_rate": 1e-4} | (changes or {})
        config = getattr(trl, f"{kind}Config")(**settings)
        prompts = PROMPTS[: 3 * config.generation_batch_size // config.num_generations]
        data = {name: Dataset.from_dict({"prompt": prompts}) for name in ("train_dataset", "eval_dataset")}
        trainer = getattr(trl, f"{kind}Trainer")(model, recording, config, **data, callbacks=list(callbacks), **options)
        trainer.train(resume_from_checkpoint=resume)
        trainer.accelerator.wait_for_everyone()
        logs = [each for each in trainer.state.log_history if each["step"] > seen[0][0]]
        lags = [each["crosscard/lag"] for each in logs if "crosscard/lag" in each]
        return seen, lags, trainer

    def compare(lags, **options):
        (expected, none, _), (seen, logged, trainer) = run(False, **options), run(True, **options)
        assert seen == expected and not none, (seen, expected, none)
        assert logged == lags or not trainer.is_world_process_zero(), logged
        return trainer

    evaluated = {"eval_strategy": "steps", "eval_steps": 4, "per_device_eval_batch_size": 12}
    saved = {"max_steps": 7, "save_strategy": "steps", "save_steps": 2}
    trainer = compare([0, 1, 1, 1, 1, 1, 1], changes=saved | evaluated)
    assert not trainer.is_world_process_zero() or set(trainer._logs["extra"]["crosscard/version"]) <= {6, 8}
    reused = {"max_steps": 8, "gradient_accumulation_steps": 2, "steps_per_generation": 2, "num_iterations": 2}
    compare([0, 1, 1, 1], changes=reused, peft_config=LoraConfig(r=4, target_modules="all-linear"))
    if trainer.accelerator.num_processes > 1:  # which Transformers cannot resume on a CPU
        return compare([0, 1, 1], kind="RLOO")
    compare([0, 1, 1, 1, 1], changes=saved, resume=f"{folder}/checkpoint-2")

    class Interrupt(TrainerCallback):
        def on_step_end(self, *_, **__):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        long = {"max_completion_length": 200, "generation_kwargs": {"ignore_eos": True}}
        run(True, callbacks=[Interrupt()], changes=long | {"vllm_importance_sampling_correction": False})
    assert "crosscard-generate" not in [thread.name for thread in threading.enumerate()]
    with pytest.raises(crosscard.UsageError, match="cannot run with rollout_func"):
        run(True, rollout_func=lambda *_: None)
    too_long = mock.patch(f"{__name__}.PROMPTS", [PROMPTS[0], "word " * 300, PROMPTS[2]])
    with too_long, pytest.raises(crosscard.UsageError, match="answered 400"):
        run(True, changes={"shuffle_dataset": False})
    return compare([0, 1, 1], kind="RLOO")


def async_lora():
    from peft import LoraConfig

    return async_grpo(peft_config=LoraConfig(r=4, lora_alpha=64, target_modules="all-linear"))


def online_dpo():
    from transformers import AutoTokenizer
    from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

    config = OnlineDPOConfig(**COMMON, **SERVER, max_new_tokens=8, max_length=64)
    config.model_init_kwargs = {"device_map": None}
    # This trainer asks the accelerator for its index, and there is none.
    with mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cpu")):
        return make(OnlineDPOTrainer, config, processing_class=AutoTokenizer.from_pretrained(model))


def async_grpo(**options):
    config = trl.AsyncGRPOConfig(**COMMON, **GROUPS, weight_sync_steps=2, max_concurrent_rollouts=8)
    return make(trl.AsyncGRPOTrainer, config, [[{"role": "user", "content": prompt}] for prompt in PROMPTS], **options)


def fsdp():
    """No TRL: a sharded model, and `VLLMSync` on every rank."""
    from torch.distributed.fsdp import fully_shard

    from crosscard.sync.weights import manifest_of
    from tests.vllm import models

    torch.distributed.init_process_group("gloo")
    policy = models.load(model)
    next(models.training_steps(policy, 1e-2))
    if torch.distributed.get_rank() == 0:
        policy.save_pretrained(Path(folder, "trained"))
    fully_shard(policy, mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (2,)))
    with crosscard.VLLMSync(check="raise") as sync:
        try:
            sync.send(policy.state_dict() | {"extra": torch.ones(1)})
        except crosscard.MismatchError:  # on every rank, or the next sync would hang
            first = sync.send(policy).version
        assert sync.check(policy) < 1e-3
        assert all(isinstance(each, torch.distributed.tensor.DTensor) for each in policy.parameters())
        weights = policy.state_dict()
        plain = {"model.norm.weight": weights.pop("model.norm.weight").full_tensor()} | weights
        assert sync.send(iter(plain.items()), manifest_of(plain)).version == first + 1  # it starts unsharded
    if torch.distributed.get_rank() == 0:
        wrapped = models.load(Path(folder, "trained"))
        alone = torch.distributed.new_group([0], use_local_synchronization=True)
        with crosscard.VLLMSync(check="raise") as sync:
            sync.send(torch.compile(torch.nn.parallel.DistributedDataParallel(wrapped, process_group=alone)))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__" and name == "fsdp":
    fsdp()
elif __name__ == "__main__":
    trainer = globals()[name]()
    if not trainer.state.global_step:
        trainer.train()
    if trainer.is_world_process_zero():
        Path(folder, "logs.json").write_text(json.dumps(trainer.state.log_history))
        trained = trainer.model.merge_and_unload() if name in ("sweep", "async_lora") else trainer.model
        trained.save_pretrained(Path(folder, "trained"))
    # A rank that exits straight after the trainer's own last gather can abort in gloo's thread.
    trainer.accelerator.wait_for_everyone()
