"""Real servers that quantise to fp8, with the kernels of `fp8.py`."""

from itertools import islice

import pytest
import torch

from crosscard import VLLMSync
from tests.lora.adapters import adapted, scores, step
from tests.vllm import fp8, models
from tests.vllm.serving import BACKEND, ONE_PROCESS, Served

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]


@pytest.mark.wide
def test_deltas_of_codes_equal_a_fresh_load_at_tensor_parallel_2(tmp_path):
    path, trained = models.save_tiny("qwen", tmp_path / "model", num_key_value_heads=1), tmp_path / "trained"
    flags = *BACKEND, *fp8.FLAGS, "--dtype", "float16", "--skip-tokenizer-init", "--tensor-parallel-size", "2"
    model = models.load(path)
    with Served(path, tmp_path, *flags, address=tmp_path / "sync") as server:
        with VLLMSync(server.url, address=server.address, delta=True) as sync:
            reports = [sync.send(model) for _ in islice(models.training_steps(model, 1e-3), 6)]
        assert [each.mode for each in reports] == 2 * ["dense"] + 4 * ["delta"]
        assert {(each.verified, each.repaired, *each.fallback) for each in reports[1:]} == {("weights", ())}
        model.save_pretrained(trained)
        assert not any(server.rpc("differences_from", str(trained)))
        assert all(server.rpc("differences_from", path))


@pytest.mark.wide
def test_an_adapter_brings_back_a_base_that_a_sleep_discarded_and_merged_deltas_follow(tmp_path):
    path = models.save_tiny("qwen", tmp_path / "model", dtype="bfloat16")
    flags = *BACKEND, *fp8.FLAGS, "--enable-lora", "--dtype", "bfloat16", "--skip-tokenizer-init"
    model = adapted(path)
    with Served(path, tmp_path, *flags, address=tmp_path / "sync", **ONE_PROCESS) as server:
        with VLLMSync(server.url, address=server.address, lora="adapter") as sync:
            sync.send(model)
            before = scores(server, "crosscard-adapter")
            server.post("/sleep?level=2")
            server.post("/wake_up")
            sync.send(model)  # unless the trainer has caught it up already, this has the base
            assert "quantised layers as their codes" in server.log  # which only a whole base has it prove
            assert sync.send(model).repaired == ()
            assert torch.equal(scores(server, "crosscard-adapter"), before)
        with VLLMSync(server.url, address=server.address, lora="merge", delta=True) as sync:
            reports = [sync.send(step(model, 1e-4)) for _ in range(3)]
        assert (reports[-1].mode, reports[-1].verified, reports[-1].fallback) == ("delta", "weights", {})
