"""TRL's trainers as people run them, one after another against the same fp32 server, with an API key and no
development mode.
"""

import json
import subprocess
import sys

import pytest

from tests.vllm import models, serving

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]
TOKENS = list(range(100, 116))
KEY = {"VLLM_API_KEY": "a-key-for-this-test-alone"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    path = models.save_tiny("tied", folder / "model", tokenizer=True)
    flags = (*serving.BACKEND, "--dtype", "float32", "--enable-lora")
    with serving.Served(path, folder, *flags, address=folder / "sync", VLLM_SERVER_DEV_MODE=None, **KEY) as server:
        yield server


def launch(server, folder, name, *flags, ranks=1):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks), "--master-addr", "127.0.0.1"]
    launcher = [*torchrun, "--master-port", str(serving.free_port())] if ranks > 1 else []
    command = [sys.executable, *launcher, "-m", "tests.vllm.trl_trainers", name, server.model, str(folder), *flags]
    variables = serving.environment(CROSSCARD_SERVER_URL=server.url, CROSSCARD_ADDRESS=server.address, **KEY)
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr[-6000:]
    assert KEY["VLLM_API_KEY"] not in ended.stdout + ended.stderr


def logged_steps(folder):
    steps = [step for step in json.loads((folder / "logs.json").read_text()) if "loss" in step]
    assert len(steps) == 3
    return steps


def run(server, folder, *arguments, **options):
    """Runs a trainer, and checks that the server ends with its weights."""
    launch(server, folder, *arguments, **options)
    expected = models.logprobs(models.load(folder / "trained"), TOKENS)
    assert (expected - models.logprobs(models.load(server.model), TOKENS)).abs().max() > 1e-2
    assert not server.status()["paused"]
    assert (expected - server.logprobs(TOKENS)).abs().max() < 1e-3


def train(server, folder, *arguments, synced=3, **options):
    run(server, folder, *arguments, **options)
    steps = logged_steps(folder)
    assert all(step["crosscard/wire_bytes"] > 0 for step in steps[:synced])
    return steps


def assert_on_policy(steps):
    assert all(step["sampling/sampling_logp_difference/mean"] < 1e-3 for step in steps)


def test_grpo_on_two_ranks_with_no_vllm_beside_them(server, tmp_path):
    assert_on_policy(train(server, tmp_path, "grpo", "--without-vllm", ranks=2))


@pytest.mark.wide
def test_grpo_with_lora_after_other_trainers_in_the_same_process(server, tmp_path):
    assert_on_policy(train(server, tmp_path, "sweep"))


def test_rloo(server, tmp_path):
    train(server, tmp_path, "rloo", "--without-vllm")


def test_online_dpo_sends_each_block_as_one_version(server, tmp_path):
    steps = train(server, tmp_path, "online_dpo", "--without-vllm")
    assert [step["crosscard/version"] for step in steps] == [1, 2, 3]
    assert server.get("/weight_info") == {"weight_version": "4"}  # after the last step


@pytest.mark.wide
def test_async_grpo_that_ends_between_two_syncs(server, tmp_path):
    train(server, tmp_path, "async_grpo", "--without-vllm", synced=2)


def test_async_grpo_sends_its_adapter_alone(server, tmp_path):
    train(server, tmp_path, "async_lora", "--without-vllm", synced=2)
    assert server.status()["adapter"]["in_use"]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_overlap_trains_on_the_same_prompts_one_batch_behind(server, tmp_path, ranks):
    launch(server, tmp_path, "overlapped", "--without-vllm", ranks=ranks)
    assert (models.logprobs(models.load(tmp_path / "trained"), TOKENS) - server.logprobs(TOKENS)).abs().max() < 1e-3
    assert server.metric("num_requests_running") == 0


def test_no_route_that_drives_the_server_is_open(server):
    assert [server.complete({}, path=path) for path in ("/pause", "/collective_rpc")] == [404, 404]
    for path in "/v1/crosscard", "/server_info", "/pause", "/tokenize":
        assert serving.events(server.url + path, {"type": "Inspect"}, {}) == 401


def test_a_sharded_model_through_the_client_alone(server, tmp_path):
    run(server, tmp_path, "fsdp", "--without-vllm", ranks=2)


@pytest.mark.wide
def test_the_example_of_a_loop_of_ones_own_keeps_to_its_bound(server, tmp_path):
    command = [sys.executable, serving.ROOT / "examples/own_loop.py", "--model", server.model, "--output", tmp_path]
    command += ["--steps", "8", "--max-lag", "1", "--learning-rate", "1e-3"]
    variables = serving.environment(CROSSCARD_SERVER_URL=server.url, CROSSCARD_ADDRESS=server.address, **KEY)
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr[-6000:]
    steps = [dict(part.split("=") for part in line.split()) for line in ended.stdout.splitlines()]
    assert [step["step"] for step in steps] == list("12345678")
    assert max(int(step["lag"]) for step in steps) == 1
    assert sum(int(step["dropped"]) for step in steps) > 0
    trained = models.logprobs(models.load(tmp_path), TOKENS)
    assert (trained - models.logprobs(models.load(server.model), TOKENS)).abs().max() > 1e-2
    assert (trained - server.logprobs(TOKENS)).abs().max() < 1e-3
    assert server.metric("num_requests_running") == 0
