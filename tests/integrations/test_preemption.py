import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from transformers.trainer_jit_checkpoint import CheckpointManager

from crosscard.integrations.trl import preemption
from tests.vllm import models, serving


@pytest.mark.parametrize(("signalled", "ranks", "saves"), [(True, 1, True), (False, 1, False), (True, 2, False)])
def test_a_failure_saves_only_after_sigterm_and_with_every_rank(signalled, ranks, saves, tmp_path, monkeypatch):
    def train():
        if signalled:
            manager._sigterm_handler(None, None)
        raise ConnectionError("The judge has gone.")

    monkeypatch.setattr(preemption, "_SIGNALLING_SECONDS", 0.5 * signalled)
    monkeypatch.setattr(preemption, "_GATHERING_SECONDS", 0.05)
    monkeypatch.setattr(preemption.distributed_c10d, "_get_default_store", torch.distributed.HashStore)
    saved, owner = [], SimpleNamespace(train=train, model=None, state=SimpleNamespace(global_step=8))
    manager = CheckpointManager(owner, kill_wait=0.01)
    owner.accelerator = SimpleNamespace(num_processes=ranks, process_index=0)
    owner.callback_handler = SimpleNamespace(callbacks=[SimpleNamespace(jit_manager=manager)])
    owner._get_output_dir, owner._save_checkpoint = lambda trial: tmp_path, lambda model, trial: saved.append(8)
    preemption.save_on_failure(owner)
    with pytest.raises(ConnectionError):
        owner.train()
    assert saved == [8] * saves


@pytest.mark.vllm
def test_two_ranks_that_lose_their_judge_after_sigterm_save_together(tmp_path):
    model, out = models.save_tiny("qwen", tmp_path / "model"), tmp_path / "out"

    def run(rank):
        command = [sys.executable, "-m", "tests.integrations.preempted", model, out, tmp_path / "store"]
        variables = serving.environment(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=240).stderr

    with ThreadPoolExecutor(2) as pool:
        for said in pool.map(run, "01"):
            assert "ConnectionError: The judge has gone" in said
    saved = {file.name for file in out.glob("checkpoint-2/*")}
    assert saved >= {"model.safetensors", "optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"}
    assert "checkpoint-is-incomplete.txt" not in saved
