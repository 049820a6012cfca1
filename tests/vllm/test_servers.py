"""Several servers of one model: one through the worker extension, and one in a pipeline of two stages."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from crosscard import PeerLostError, UsageError, VLLMSync
from tests.contract.servers import ServerContract
from tests.contract.trainer import backwards
from tests.contract.vllm import Observed
from tests.vllm import models
from tests.vllm.doomed_trainer import interrupted, manifest
from tests.vllm.serving import (
    BACKEND,
    ONE_PROCESS,
    PROBE,
    Served,
    assert_exact_after_ten_deltas,
    assert_refuses_to_load_from_elsewhere,
)
from tests.waiting import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]
FLAGS = ("--dtype", "bfloat16", "--skip-tokenizer-init")
EXTENSION = ("--worker-extension-cls", "tests.vllm.probe.ProbedExtension")
FEW_BLOCKS = ("--block-size", "32", "--num-gpu-blocks-override", "9")
UNCHECKED = {"delta": True, "check": None}  # on the CPU, any request ends a pipeline
TOKENS = list(range(3, 35))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("qwen")


@pytest.fixture(scope="module")
def path(folder):
    return models.save_tiny("qwen", folder / "model")


@pytest.fixture(scope="module")
def servers(path, folder):
    extended = Served(path, folder, *FLAGS, *EXTENSION, *FEW_BLOCKS, address=folder / "sync", **ONE_PROCESS)
    pipeline = Served(path, folder, *FLAGS, *BACKEND, *PROBE, "--pipeline-parallel-size", "2", address=folder / "sync")
    servers = [extended.start(), pipeline.start()]
    try:
        yield [server.wait() for server in servers]
    finally:
        for server in servers:
            server.kill()


class TestContract(ServerContract):
    @pytest.fixture
    def server(self, servers):
        return Observed(servers[0])

    @pytest.fixture
    def connect(self, servers):
        return partial(VLLMSync, servers[0].url, address=servers[0].address)


def test_ten_deltas_equal_a_fresh_load_on_both(servers, path, tmp_path):
    with VLLMSync([server.url for server in servers], address=servers[0].address, **UNCHECKED) as sync:
        assert_exact_after_ten_deltas(sync, models.load(path), servers, tmp_path)


def test_a_server_with_one_worker_takes_a_version_with_no_request(servers, path):
    server, weights = servers[0], models.load(path).state_dict()
    with VLLMSync(server.url, address=server.address) as sync:
        sync.send(weights)
        seen = len(server.log)
        report = sync.send(weights, version=41)
        assert "HTTP/1.1" not in server.log[seen:]
    assert 0 < report.pause_seconds < report.seconds
    assert (server.paused, server.get("/weight_info")) == (False, {"weight_version": "41"})
    assert "HTTP/1.1" in server.log[seen:]  # so a request would have shown


def test_a_refusal_keeps_its_class_on_its_way_from_the_engine(servers, path):
    server, weights = servers[0], models.load(path).state_dict()
    with VLLMSync(server.url, address=server.address) as sync:
        sync.send(weights)
        server.post("/sleep?level=1")
        try:
            with pytest.raises(UsageError, match="asleep") as refusal:
                sync.send(weights)
            assert not refusal.value.weights_touched
        finally:
            server.post("/wake_up")
        sync.send(weights)
    assert not server.paused


def test_an_http_caller_cannot_use_vllms_own_loading_methods(servers, path):
    for server in servers:
        assert_refuses_to_load_from_elsewhere(server, path)


def test_a_request_preempted_for_lack_of_cache_finishes_under_one_version(servers, path):
    server, weights = servers[0], models.load(path).state_dict()
    uniform = weights | {"model.norm.weight": torch.zeros_like(weights["model.norm.weight"])}
    with VLLMSync(server.url, address=server.address) as sync, ThreadPoolExecutor(8) as clients:
        sync.send(weights)
        before = server.metric("num_preemptions_total")
        responses = [clients.submit(server.generate, [token] * 60, 40) for token in range(3, 11)]
        wait_until(lambda: server.metric("num_preemptions_total") > before)
        sync.send(uniform)
        versions = [{abs(each + math.log(500)) < 1e-3 for each in response.result()} for response in responses]
    assert {True, False} not in versions
    assert {False} in versions
    assert {True} in versions  # those that had not begun


@pytest.mark.parametrize("pause", ["keep", "continue"])
def test_a_request_goes_on_through_a_sync_and_leaves_nothing_stale_in_the_prefix_cache(servers, path, pause):
    server, weights, prompt = servers[0], models.load(path).state_dict(), list(range(3, 43))
    changed = {name: tensor * (1.5 if "v_proj" in name else 1) for name, tensor in weights.items()}
    with VLLMSync(server.url, address=server.address, pause=pause) as sync, ThreadPoolExecutor(1) as client:
        sync.send(weights)
        preempted, generated = server.metric("num_preemptions_total"), server.metric("generation_tokens_total")
        response = client.submit(server.continuation, prompt, 200)
        wait_until(lambda: server.metric("generation_tokens_total") > generated)
        sync.send(changed)
        assert not response.done()
        tokens = prompt + [int(token.removeprefix("token_id:")) for token in response.result()["tokens"]]
    assert (server.metric("num_preemptions_total") > preempted) == (pause == "keep")
    server.generate(prompt, 1)  # through which a later request could reach that one's blocks
    after, hits = server.generate(tokens, 2), server.metric("prefix_cache_hits_total")
    assert server.generate(tokens, 2) == pytest.approx(after, abs=0.02)
    wait_until(lambda: server.metric("prefix_cache_hits_total") > hits)  # so the cache works again
    assert server.post("/reset_prefix_cache")["success"]
    assert server.generate(tokens, 2) == pytest.approx(after, abs=0.02)


def test_with_min_servers_a_frozen_server_is_left_out_and_catches_up(servers, path, tmp_path):
    (extended, pipeline), model = servers, models.load(path)
    steps, engine = models.training_steps(model, 1e-4), pipeline.process("EngineCore")
    with VLLMSync(
        [extended.url, pipeline.url], address=extended.address, min_servers=1, timeout=8, **UNCHECKED
    ) as sync:
        sync.send(model)
        engine.suspend()
        try:
            for _ in range(2):
                next(steps)
                report = sync.send(model)
                assert (report.mode, list(report.left_out)) == ("delta", [pipeline.url])
                assert not extended.paused
        finally:
            engine.resume()
        wait_until(lambda: not pipeline.paused and pipeline.status())
        next(steps)
        report = sync.send(model)
    assert (report.mode, report.left_out, report.caught_up) == ("delta", {}, (pipeline.url,))
    model.save_pretrained(tmp_path)
    assert not any(any(server.rpc("differences_from", str(tmp_path))) for server in servers)


@pytest.mark.usefixtures("unstaged")
def test_the_extension_too_stays_paused_after_a_failed_sync_whoever_resumes_it(servers, path):
    server, weights = servers[0], models.load(path).state_dict()
    with VLLMSync(server.url, address=server.address) as sync:
        sync.send(weights)
        with pytest.raises(ZeroDivisionError):
            sync.send(interrupted(backwards(weights), 0.9, lambda: 1 / 0), manifest(weights))
        server.post("/resume")
        assert server.paused
        sync.send(weights)
    assert not server.paused


@pytest.mark.usefixtures("unstaged")
def test_a_server_joins_late_and_another_is_restarted(servers, path, tmp_path):
    extended, pipeline = servers
    model = models.load(path)
    steps = models.training_steps(model, 1e-4)
    with VLLMSync(pipeline.url, address=pipeline.address, **UNCHECKED) as sync:
        assert len(sync.send(model).paths) == 2
        sync.add_server(extended.url)
        next(steps)
        report = sync.send(model)
        assert (len(report.paths), report.mode, report.caught_up) == (3, "delta", (extended.url,))

        weights, started = model.state_dict(), time.monotonic()
        with pytest.raises(PeerLostError) as failure:
            sync.send(interrupted(backwards(weights), 0.5, extended.kill), manifest(weights))
        assert time.monotonic() - started < 5
        assert failure.value.weights_touched
        assert pipeline.paused

        extended.start()
        sync.wait_for_servers(600)
        next(steps)
        assert sync.send(model).mode == "dense"
        next(steps)
        assert sync.send(model).mode == "delta"
    model.save_pretrained(tmp_path)
    for server in servers:
        assert not any(server.wait().rpc("differences_from", str(tmp_path)))
        assert not server.paused


def test_a_server_says_which_patches_applied(servers):
    names = ["adapter-name", "adapter-policy", "adapter-slot", "commit", "drain", "loaded", "probe-alone"]
    names += ["resume-guard", "routes", "rpc-guard", "sleep", "stamp-replies", "stamp-steps"]
    for server, backend in zip(servers, ([], ["backend-calls"]), strict=True):
        needed = {name: state for name, state in server.status()["patches"].items() if state != "not needed"}
        assert needed == dict.fromkeys(names + backend, "applied")


def test_a_trainer_at_another_address_is_told_so(servers, path, tmp_path):
    with VLLMSync(servers[1].url, address=tmp_path / "elsewhere") as sync:
        with pytest.raises(PeerLostError, match=f"no trainer at {servers[1].address}"):
            sync.send(models.load(path))
        assert not servers[1].paused


@pytest.mark.usefixtures("unstaged")
def test_a_worker_killed_between_writes_fails_the_sync_at_once(servers, path):
    """The last to use the pipeline, as it ends it."""
    server, weights, killed = servers[1], models.load(path).state_dict(), []

    def kill():
        server.process("Worker_PP1").kill()
        killed.append(time.monotonic())

    with VLLMSync(server.url, address=server.address) as sync:
        sync.send(weights)
        with pytest.raises(PeerLostError) as failure:
            sync.send(interrupted(backwards(weights), 0.5, kill), manifest(weights))
    assert time.monotonic() - killed[0] < 5
    assert failure.value.weights_touched


def test_an_engine_whose_front_end_was_killed_takes_no_more_syncs(servers, path):
    """The last to use this server too. vLLM leaves its engine running."""
    server, weights = servers[0], models.load(path).state_dict()
    with VLLMSync(server.url, address=server.address) as sync:
        sync.send(weights)
        (front_end := server.process("front end")).kill()
        front_end.wait(60)
        with pytest.raises(PeerLostError):
            sync.send(weights)


def test_a_server_that_does_not_use_the_plugin_is_unchanged_and_refused(path, folder):
    with Served(path, folder, *PROBE, "--dtype", "float32", "--skip-tokenizer-init") as server:
        (modules,) = server.rpc("crosscard_modules")
        assert "crosscard.integrations.vllm" in modules
        assert not [name for name in modules if name.endswith(("engine", "extension"))]
        assert not [
            name for name in modules if name.startswith(("crosscard.sync", "crosscard.server", "crosscard.model"))
        ]
        assert server.rpc("check_health") == [None]  # one of vLLM's own worker methods
        with VLLMSync(server.url) as sync, pytest.raises(UsageError, match="--weight-transfer-config"):
            sync.send(models.load(path))
        assert not server.paused
        assert server.logprobs(TOKENS).allclose(models.logprobs(models.load(path), TOKENS), atol=1e-3)


@pytest.mark.wide
def test_a_server_without_its_plugin_is_refused(path, folder):
    flags = ("--worker-extension-cls", "tests.vllm.probe.ProbedExtension", "--skip-tokenizer-init")
    with Served(path, folder, *flags, VLLM_PLUGINS="") as server:
        with VLLMSync(server.url) as sync, pytest.raises(UsageError, match="VLLM_PLUGINS"):
            sync.send(models.load(path))
        assert not server.paused
