"""The main job from end to end: `crosscard run`, a real `vllm serve` and TRL's GRPO."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.vllm import models, serving

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]
DIFFERENCE = "sampling/sampling_logp_difference/mean"


def test_the_server_samples_from_the_trainers_policy_and_would_not_without_the_sync(tmp_path):
    server = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", models.SMOL, "--dtype", "float32"]
    server += ["--max-model-len", "256", "--enforce-eager", "--port", str(serving.free_port())]
    trainer = [sys.executable, "-m", "tests.vllm.grpo_with_control", str(tmp_path)]
    command = [sys.executable, "-m", "crosscard", "run", "--device", "cpu"]
    command += ["--server", shlex.join(server), "--trainer", shlex.join(trainer)]
    variables = serving.environment(VLLM_TARGET_DEVICE=None)  # which --device cpu sets
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        try:
            output = run.communicate(timeout=1100)[0]
        finally:
            run.terminate()
    assert run.returncode == 0, output[-6000:]

    logs = json.loads((tmp_path / "logs.json").read_text())
    synced, unsynced = logs["synced"], logs["unsynced"]
    print({name: [step[DIFFERENCE] for step in steps] for name, steps in logs.items()})
    assert [step["crosscard/version"] for step in synced] == [1, 2, 3]
    assert all(step["grad_norm"] > 0 for step in synced)
    assert all(step[DIFFERENCE] < 1e-3 for step in synced)
    assert unsynced[0][DIFFERENCE] < 1e-3
    assert all(step[DIFFERENCE] > 1e-3 for step in unsynced[1:])
    for step in synced:
        assert step["crosscard/seconds"] >= step["crosscard/pause_seconds"] > 0
        assert step["crosscard/wire_bytes"] > 0
        assert step["crosscard/stages/http"] > 0
