"""GRPO against this vLLM, by the TRL beside it and by each folder in CROSSCARD_TEST_TRL. See .ci/matrix."""

import json
import os
import subprocess
import sys

import pytest

from crosscard.bench.vllm.command import vllm_release
from tests.lora.adapters import scores
from tests.releases.launched import Launched
from tests.vllm import models, serving

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]
OTHERS = list(filter(None, os.environ.get("CROSSCARD_TEST_TRL", "").split(os.pathsep)))
DIFFERENCE = "sampling/sampling_logp_difference/mean"
TOKENS = list(range(100, 116))


def takes_adapters():
    return vllm_release() >= (0, 21)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    path = models.save_tiny("tied", folder / "model", tokenizer=True)
    with Launched(path, folder, "--dtype", "float32", *["--enable-lora"] * takes_adapters()) as server:
        yield server


@pytest.mark.parametrize(
    ("trainer", "trl"),
    # An adapter needs the base as it was loaded, which full training changes.
    [("lora", ""), *(("full", folder) for folder in OTHERS), *(("overlap", folder) for folder in OTHERS)],
    ids=lambda text: os.path.basename(text),
)
def test_the_server_samples_from_the_trainers_policy(server, tmp_path, trainer, trl):
    variables = serving.environment(CROSSCARD_SERVER_URL=server.url, CROSSCARD_ADDRESS=server.address)
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [trl, variables["PYTHONPATH"]]))
    command = [sys.executable, "-m", "tests.releases.grpo", trainer, server.model, str(tmp_path)]
    if server.get("/version")["version"].startswith("0.14."):
        command.append("--without-vllm")  # TRL cannot be imported beside it
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=800)
    assert ended.returncode == 0, ended.stderr[-6000:]

    steps = [step for step in json.loads((tmp_path / "logs.json").read_text()) if "loss" in step]
    lags = [step.get("crosscard/lag", 0) for step in steps]
    assert lags == ([0, 1, 1] if trainer == "overlap" else [0, 0, 0])
    assert [step[DIFFERENCE] < 1e-3 for step in steps] == [not lag for lag in lags]
    expected = models.logprobs(models.load(tmp_path / "trained"), TOKENS)
    assert (expected - models.logprobs(models.load(server.model), TOKENS)).abs().max() > 1e-2
    assert (expected - scores(server, server.model, TOKENS)).abs().max() < 1e-3
