"""A run from a config file, with real vLLM and TRL, through what a night may bring."""

import json
import os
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
KILLS = int(os.environ.get("CROSSCARD_TEST_KILLS", "1"))


@pytest.mark.wide
def test_it_outlasts_a_killed_server_and_resumes_after_a_preemption(start, tmp_path):
    model, out = models.save_tiny("qwen", tmp_path / "model", tokenizer=True), tmp_path / "out"
    server = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--port", str(free_port())]
    server += ["--max-model-len", "256", "--enforce-eager", "--dtype", "float32", "--max-lora-rank", "8"]

    def begin(last_step):
        options = {"server": shlex.join(server), "service": python(SERVER, "--port", free_port())}
        options["trainer"] = shlex.join([sys.executable, "-m", "tests.placement.overnight", model, str(out), last_step])
        (tmp_path / "run.yaml").write_text(yaml.dump(options | {"share_cards": True, "lora": True}))
        variables = serving.ENVIRONMENT | {"PYTHONPATH": str(serving.ROOT)}
        return start("--config", tmp_path / "run.yaml", env=variables, stop=())

    def trained():
        return [json.loads(line) for file in out.glob("steps") for line in file.read_text().split("\n")[:-1]]

    def train(more):
        goal = len(trained()) + more
        wait_until(lambda: len(trained()) >= goal or run.launcher.poll() is not None, 600)
        assert run.launcher.poll() is None, run.out[-3000:] + run.err

    run = begin("100000")
    train(3)
    [supervisor] = psutil.Process(run.launcher.pid).children()
    for kill in range(1, KILLS + 1):
        [killed] = (each for each in supervisor.children() if "serve" in each.cmdline())
        killed.kill()
        wait_until(lambda kill=kill: f"starting it again ({kill} of 3" in run.err)
        train(4)
    everyone = [psutil.Process(run.launcher.pid), supervisor, *supervisor.children(recursive=True)]
    for process in everyone:  # as Slurm does, so that the server ends before the trainer has saved
        process.terminate()
    assert run.finish(300) == 128 + signal.SIGTERM
    assert "cut off" not in run.err and not psutil.wait_procs(everyone, 5)[1]
    assert any(out.glob("checkpoint-*")), run.out[-3000:] + run.err
    [saved] = out.glob("checkpoint-*")
    assert not (saved / "checkpoint-is-incomplete.txt").exists()
    last = len(trained())
    assert saved.name == f"checkpoint-{last}"

    run = begin(str(last + 4))
    assert run.finish(600) == 0, run.out[-3000:] + run.err
    steps = trained()
    assert [(each["step"], each["prompt"]) for each in steps] == [
        (n + 1, f"Count from {n % 7}:") for n in range(last + 4)
    ]
    for each in steps:
        assert each["step"] - each["version"] in (0, 1)
        assert [int(version) for version, gap in each["gaps"].items() if gap < 1e-4] == [each["version"]], each
    print(f"{len(steps)} steps, {sum(each['step'] - each['version'] for each in steps)} of them a batch behind")
