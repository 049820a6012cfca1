"""The main job from end to end: `crosscard run`, a real `vllm serve` and TRL's GRPO."""

import json
import shlex
import subprocess
import sys

import pytest
import torch

from tests.vllm import models, serving

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]
DIFFERENCE = "sampling/sampling_logp_difference/mean"


def launch(folder, model, trainer, server_flags, run_flags, **variables):
    server = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *server_flags]
    server += ["--port", str(serving.free_port())]
    trainer = [sys.executable, "-m", *trainer, "--model", model]
    command = [sys.executable, "-m", "crosscard", "run", *run_flags]
    command += ["--server", shlex.join(server), "--trainer", shlex.join(trainer)]
    variables = serving.environment(VLLM_TARGET_DEVICE=None, **variables)  # which --device cpu sets
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        try:
            output = run.communicate(timeout=1100)[0]
        finally:
            run.terminate()
    (folder / "run.log").write_text(output)
    assert run.returncode == 0, output[-6000:]


def run_grpo(folder, model, steps, *flags, **variables):
    """What each step logged with the sync, and without it."""
    launch(folder, model, ["tests.vllm.grpo_with_control", str(folder), str(steps)], *flags, **variables)
    logs = json.loads((folder / "logs.json").read_text())
    print({name: [step[DIFFERENCE] for step in steps] for name, steps in logs.items()})
    return logs["synced"], logs["unsynced"]


@pytest.mark.gpu
def test_twenty_steps_of_a_1_5b_model_with_both_roles_on_one_card(tmp_path):
    pytest.importorskip("vllm")
    pytest.importorskip("trl")
    if torch.get_device_module().mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB free")
    with torch.device(torch.accelerator.current_accelerator()):
        model = models.save_tiny("qwen", tmp_path / "model", tokenizer=True, **models.QWEN_1_5B)
    torch.accelerator.empty_cache()
    sharing = ["--share-cards", "--trainer-cards", "0", "--server-cards", "0"]
    synced, unsynced = run_grpo(tmp_path, model, 20, serving.CARD_FLAGS, sharing, OMP_NUM_THREADS="4")
    assert [step["crosscard/version"] for step in synced] == list(range(1, 21))
    assert all(step["grad_norm"] > 0 for step in synced)
    assert all(step["crosscard/delta"] for step in synced[5:])
    assert not any(step["crosscard/repaired"] for step in synced)
    rounding = synced[0][DIFFERENCE]  # before any step, both sides hold the checkpoint
    assert all(step[DIFFERENCE] < 2 * rounding for step in synced)
    assert all(step[DIFFERENCE] > 3 * rounding for step in unsynced[10:])


@pytest.mark.gpu
@pytest.mark.parametrize("options", ["--lora 16", "--lora 16 --4bit", ""])
def test_the_quick_start_runs_200_steps_with_no_alarm_and_moves_the_server_as_the_trainer(tmp_path, options):
    pytest.importorskip("vllm")
    pytest.importorskip("trl")
    model = models.save_tiny("tied", tmp_path / "model", tokenizer=True, **models.SMOL_SIZES)
    flags = ["--share-cards", "--trainer-cards", "0", "--server-cards", "0", *["--lora"] * bool(options)]
    trainer = ["tests.lora.quick_start", str(tmp_path), "--steps", "200", *options.split()]
    launch(tmp_path, model, trainer, serving.CARD_FLAGS, flags, OMP_NUM_THREADS="2")
    found = json.loads((tmp_path / "found.json").read_text())
    print(options, found)
    assert found["adapter"] == bool(options)
    assert found["steps"] == 200 and found["checks"] >= 2
    assert found["server"] == pytest.approx(found["trainer"], rel=0.3)
    assert found["correlation"] > (0.5 if "4bit" in options else 0.9)  # which rests on another base


@pytest.mark.wide
def test_the_server_samples_from_the_trainers_policy_and_would_not_without_the_sync(tmp_path):
    flags = ["--dtype", "float32", "--max-model-len", "256", "--enforce-eager"]
    synced, unsynced = run_grpo(tmp_path, models.SMOL, 3, flags, ["--device", "cpu"])
    assert [step["crosscard/version"] for step in synced] == [1, 2, 3]
    assert all(step["grad_norm"] > 0 for step in synced)
    assert all(step[DIFFERENCE] < 1e-3 for step in synced)
    assert unsynced[0][DIFFERENCE] < 1e-3
    assert all(step[DIFFERENCE] > 1e-3 for step in unsynced[1:])
    for step in synced:
        assert step["crosscard/seconds"] >= step["crosscard/pause_seconds"] > 0
        assert step["crosscard/wire_bytes"] > 0
        assert step["crosscard/stages/http"] > 0
        assert step["crosscard/stages/gather"] == 0  # as the parameters are read where they lie
