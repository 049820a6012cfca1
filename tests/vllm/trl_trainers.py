"""Trains a tiny model for three steps with one of TRL's trainers. Run as `NAME MODEL FOLDER`."""

import json
import sys
from pathlib import Path
from unittest import mock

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
    with pytest.raises(crosscard.MismatchError, match="apart, and the server ties them"):
        grpo(peft_config=LoraConfig(r=4, target_modules=["embed_tokens", "q_proj"])).train()
    other = trl.GRPOConfig(**COMMON, **SERVER, **GROUPS, top_k=2, model_init_kwargs={"rms_norm_eps": 0.1})
    with pytest.raises(crosscard.MismatchError, match=r"rms_norm_eps is 0\.1"):
        make(trl.GRPOTrainer, other).train()
    other.model_init_kwargs = None
    with pytest.raises(crosscard.MismatchError, match="--return-sampling-mask"):
        make(trl.GRPOTrainer, other).train()
    sweep.interrupted = grpo(callbacks=[Interrupt()])
    with pytest.raises(KeyboardInterrupt):
        sweep.interrupted.train()
    trainer = grpo(peft_config=LoraConfig(r=4, lora_alpha=64, target_modules="all-linear"))
    trainer.model.base_model.model.v_head = torch.nn.Linear(2, 1).requires_grad_(False)
    return trainer


def rloo():
    return make(trl.RLOOTrainer, trl.RLOOConfig(**COMMON, **SERVER, **GROUPS))


def online_dpo():
    from transformers import AutoTokenizer
    from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

    config = OnlineDPOConfig(**COMMON, **SERVER, max_new_tokens=8, max_length=64)
    config.model_init_kwargs = {"device_map": None}
    # This trainer asks the accelerator for its index, and there is none.
    with mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cpu")):
        return make(OnlineDPOTrainer, config, processing_class=AutoTokenizer.from_pretrained(model))


def async_grpo():
    from trl.trainer import async_grpo_trainer

    # TRL's two calls that need an NVIDIA card.
    async_grpo_trainer.get_peak_flops_per_device = lambda *_: None
    async_grpo_trainer._flash_attn = lambda: mock.Mock(flash_attn_varlen_func=packed_attention)
    config = trl.AsyncGRPOConfig(**COMMON, **GROUPS, weight_sync_steps=2, max_concurrent_rollouts=8)
    return make(trl.AsyncGRPOTrainer, config, [[{"role": "user", "content": prompt}] for prompt in PROMPTS])


def packed_attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """FlashAttention's variable-length call, which exists for GPUs alone."""
    outputs = []
    for index in range(len(cu_seqlens_q) - 1):
        queries, keys = (slice(*bounds[index : index + 2].tolist()) for bounds in (cu_seqlens_q, cu_seqlens_k))
        q, k, v = (tensor.transpose(0, 1) for tensor in (query[queries], key[keys], value[keys]))
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=softmax_scale)
        outputs.append(attended.transpose(0, 1))
    return torch.cat(outputs)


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
            assert sync.send(policy).version == 1
        assert sync.check(policy) < 1e-3
        assert all(isinstance(each, torch.distributed.tensor.DTensor) for each in policy.parameters())
        weights = policy.state_dict()
        plain = {"model.norm.weight": weights.pop("model.norm.weight").full_tensor()} | weights
        assert sync.send(iter(plain.items()), manifest_of(plain)).version == 2  # the first tensor is not sharded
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
    trainer.train()
    if trainer.is_world_process_zero():
        Path(folder, "logs.json").write_text(json.dumps(trainer.state.log_history))
        trained = trainer.model.merge_and_unload() if name == "sweep" else trainer.model
        trained.save_pretrained(Path(folder, "trained"))
    # A rank that exits straight after the trainer's own last gather can abort in gloo's thread.
    trainer.accelerator.wait_for_everyone()
