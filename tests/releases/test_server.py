"""What must hold on every vLLM release, with the flags that `crosscard run` picks for it. See .ci/matrix."""

import re

import pytest
import torch

from crosscard import ResourceError, VLLMSync
from crosscard.sync.weights import manifest_of
from tests.releases.launched import Launched
from tests.vllm import models
from tests.vllm.serving import assert_exact_after_ten_deltas
from tests.waiting import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]
TOKENS = list(range(3, 35))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with Launched(models.save_tiny("qwen", folder / "model", tokenizer=True), folder, "--dtype", "bfloat16") as server:
        yield server


@pytest.fixture
def sync(server):
    with VLLMSync(server.url, address=server.address, delta=True) as sync:
        yield sync


def test_ten_deltas_equal_a_fresh_load(server, sync, tmp_path):
    assert_exact_after_ten_deltas(sync, models.load(server.model), [server], tmp_path)


def test_it_generates_from_the_new_weights_alone(server, sync):
    model = models.load(server.model)
    sync.send(model)
    prompt = list(range(3, 203))  # longer than a block of the prefix cache
    before = server.generate(prompt, 2)
    next(models.training_steps(model, 3e-2))
    assert (server.logprobs(TOKENS) - models.logprobs(model, TOKENS)).abs().mean() > 0.2
    sync.send(model)
    after = server.generate(prompt, 2)
    assert (server.logprobs(TOKENS) - models.logprobs(model, TOKENS)).abs().mean() < 0.05
    server.post("/reset_prefix_cache")
    assert server.generate(prompt, 2) == after != before


@pytest.mark.parametrize("stream", [False, True])
def test_each_route_names_the_version_of_its_tokens(server, sync, stream):
    if server.get("/version")["version"].startswith("0.14."):
        pytest.skip("needs vLLM 0.21 or later")
    number, asked = sync.send(models.load(server.model)).version, {"max_tokens": 5, "ignore_eos": True, "n": 2}
    own = {"output_kind": 1, "n": 1} if stream else {"output_kind": 2}  # vLLM 0.21 streams one choice there
    bodies = {
        "/v1/completions": {"prompt": TOKENS, **asked},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}], **asked},
        "/inference/v1/generate": {"token_ids": TOKENS, "sampling_params": asked | own},
    }
    for path, body in bodies.items():
        replies = server.complete(body | {"stream": stream, "return_weight_versions": True}, path=path)
        ended = [choice for reply in replies for choice in reply["choices"] if choice.get("finish_reason")]
        spans, count = [{"version": str(number), "start": 0, "end": 5}], body.get("sampling_params", body)["n"]
        assert [each["weight_versions"] for each in ended] == [spans] * count


def test_half_a_version_keeps_it_paused(server, sync, monkeypatch):
    monkeypatch.setenv("CROSSCARD_STAGE_MB", "0")  # or the broken version would never leave the staging area
    weights = models.load(server.model).state_dict()

    def broken():
        yield from list(reversed(weights.items()))[:-1]  # out of order, so each is sent at once
        raise torch.OutOfMemoryError

    with pytest.raises(ResourceError) as failure:
        sync.send(broken(), manifest_of(weights))
    assert failure.value.weights_touched
    server.post("/resume")
    assert server.paused
    sync.send(weights)
    assert not server.paused


@pytest.mark.parametrize(
    "requests",
    [("/sleep?level=2", "/wake_up?tags=weights"), ("/pause", "/release_kv_cache_memory")],
    ids=["sleep", "release"],
)
def test_it_stays_paused_until_its_kv_cache_wakes(server, sync, requests):
    routes = server.get("/openapi.json")["paths"]
    if requests[-1].partition("?")[0] not in routes or server.get("/version")["version"].startswith("0.14."):
        pytest.skip("needs vLLM with that route, and an engine that pauses")
    for request in requests:
        server.post(request)
    sync.send(models.load(server.model))
    assert server.paused
    server.post("/resume")
    assert server.paused
    server.post("/wake_up?tags=kv_cache")
    assert not server.paused
    assert len(server.generate(TOKENS, 2)) == 2


def test_syncs_leave_no_routine_lines_on_the_screen(server, sync):
    model = models.load(server.model)
    sync.send(model)
    lines = []
    for marker in ("before", "after"):
        server.get(f"/v1/models?{marker}")
        wait_until(lambda marker=marker: f"/v1/models?{marker}" in server.log)
        lines.append(server.log.splitlines())
        for _ in range(5):
            sync.send(model)
    shown = [line for line in lines[1][len(lines[0]) :] if not re.search("/v1/models|throughput", line)]
    assert shown == []
