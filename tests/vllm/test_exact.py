"""After ten optimiser steps, a bf16 server holds the very bits of a fresh dense load."""

import pytest

from crosscard import VLLMSync
from tests.vllm import models
from tests.vllm.serving import (
    BACKEND,
    PROBE,
    Served,
    assert_exact_after_ten_deltas,
    assert_refuses_to_load_from_elsewhere,
    free_port,
)

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]
TINY = (*BACKEND, *PROBE, "--dtype", "bfloat16", "--skip-tokenizer-init")


@pytest.mark.wide
def test_data_parallel_engines(tmp_path):
    path = models.save_tiny("tied", tmp_path / "tied")
    flags = (*TINY, "--data-parallel-size", "2", "--api-server-count", "1")
    with Served(path, tmp_path, *flags) as server, VLLMSync(server.url, delta=True) as sync:
        model = models.load(path)
        assert_exact_after_ten_deltas(sync, model, [server], tmp_path / "trained")
        # Only the first engine answers a probe. The second has verified its checksum like any receiver.
        assert len(sync.send(model).paths) == 2


@pytest.mark.wide
def test_packed_experts_at_a_tcp_address(tmp_path):
    path = models.save_tiny("moe", tmp_path / "moe")
    address, token = f"tcp://127.0.0.1:{free_port()}", "a-token-for-this-test-alone"
    with (
        Served(path, tmp_path, *TINY, address=address, CROSSCARD_TOKEN=token) as server,
        VLLMSync(server.url, address=address, token=token, delta=True) as sync,
    ):
        model = models.load(path)
        steps = models.training_steps(model, 1e-3)
        for _ in range(11):
            next(steps)
            report = sync.send(model)
        # The CPU kernel packs the experts in place, at the same shape, which only the proof can notice.
        assert report.verified == "weights"
        model.save_pretrained(tmp_path / "trained")
        assert_refuses_to_load_from_elsewhere(server, path)
        assert not any(server.rpc("differences_from", str(tmp_path / "trained")))
        assert all(server.rpc("differences_from", path))
        assert not server.paused
        tokens = list(range(3, 35))
        assert (server.logprobs(tokens) - models.logprobs(model, tokens)).abs().mean() < 0.05

        prompt = list(range(3, 203))  # longer than a block of the prefix cache
        before = server.generate(prompt, 2)
        next(models.training_steps(model, 1e-1))
        sync.send(model)
        after = server.generate(prompt, 2)
        assert server.post("/reset_prefix_cache")["success"]
        assert server.generate(prompt, 2) == after != before  # so nothing cached by the old weights was used
