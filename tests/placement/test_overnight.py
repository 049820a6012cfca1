"""A run from a config file, with real vLLM and TRL, through what a night may bring."""

import shlex
import signal
import sys

import psutil
import pytest
import yaml

from tests.placement.roles import SERVER, python
from tests.ports import free_port
from tests.vllm import models, serving
from tests.waiting import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]

TRAINER = """
import os, sys, crosscard, datasets, trl, urllib3
crosscard.enable_trl()
def judged(completions, **_):
    print("judged", urllib3.request("GET", os.environ["CROSSCARD_SERVICE_URL"]).status)
    return [float(len(each)) for each in completions]
config = trl.GRPOConfig(
    "out", max_steps=10**6, per_device_train_batch_size=4, num_generations=4, max_completion_length=8, use_cpu=True,
    bf16=False, use_vllm=True, vllm_mode="server", report_to="none", enable_jit_checkpoint=True, save_strategy="no",
)
prompts = datasets.Dataset.from_dict({"prompt": [f"Count from {number}:" for number in range(32)]})
trl.GRPOTrainer(sys.argv[1], judged, config, prompts).train()
"""


def test_it_outlasts_a_killed_server_and_saves_when_preempted(start, tmp_path):
    model = models.save_tiny("qwen", tmp_path / "model", tokenizer=True)
    server = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--port", str(free_port())]
    options = {
        "server": shlex.join([*server, "--max-model-len", "256", "--enforce-eager", "--dtype", "float32"]),
        "service": python(SERVER, "--port", free_port()),
        "trainer": shlex.join([sys.executable, "-c", TRAINER, model]),
        "share_cards": True,
    }
    (tmp_path / "run.yaml").write_text(yaml.dump(options))
    run = start("--config", tmp_path / "run.yaml", env=serving.ENVIRONMENT, stop=())

    def steps(count):
        wait_until(lambda: run.out.count("judged 200") >= count or run.launcher.poll() is not None, 600)
        assert run.launcher.poll() is None, run.out[-3000:] + run.err

    steps(2)
    [supervisor] = psutil.Process(run.launcher.pid).children()
    [killed] = (each for each in supervisor.children() if "serve" in each.cmdline())
    killed.kill()
    wait_until(lambda: "starting it again (1 of 3" in run.err)
    steps(run.out.count("judged 200") + 3)
    run.launcher.send_signal(signal.SIGTERM)
    assert run.finish(300) == 128 + signal.SIGTERM
    [saved] = run.temporary.glob("out/checkpoint-*")
    files = {file.name for file in saved.iterdir()}
    assert files >= {"model.safetensors", "optimizer.pt", "trainer_state.json"}
    assert "checkpoint-is-incomplete.txt" not in files
    assert "cut off" not in run.err
