"""vLLM on a card in its default mode, where compiled code and captured graphs read the weights that a sync writes."""

import shutil
from itertools import islice

import pytest
import torch

from crosscard import UsageError, VLLMSync
from tests.vllm import models
from tests.vllm.serving import BACKEND, PROBE, Served, assert_exact_after_ten_deltas

pytestmark = [pytest.mark.vllm, pytest.mark.gpu, pytest.mark.timeout(1200)]
PROMPTS = [list(range(3, 11)), list(range(100, 300))]
SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "initializer_range": 0.05}


class Job:
    """A generated model, its trainer's copy, and the way to serve it."""

    def __init__(self, folder, kind, *flags, **settings):
        card = torch.accelerator.current_accelerator()
        with torch.device(card):
            self.path = models.save_tiny(kind, folder / "model", **settings)
        self.model = models.load(self.path, settings.get("dtype", torch.float32)).to(card)
        self.trained = folder / "trained"
        flags = (*BACKEND, *PROBE, "--dtype", "bfloat16", "--skip-tokenizer-init", *flags)
        self.serve = lambda **variables: Served(self.path, folder, *flags, on_card=True, **variables)

    def assert_as_restarted(self, generated):
        """The checkpoint takes the first one's path, so the new server finds the same compiled kernels cached."""
        shutil.rmtree(self.path)
        self.trained.rename(self.path)
        with self.serve() as restarted:
            assert outputs(restarted) == generated


@pytest.fixture(autouse=True)
def free_card(monkeypatch):
    pytest.importorskip("vllm")
    monkeypatch.delenv("CROSSCARD_ADDRESS", raising=False)
    yield
    torch.accelerator.empty_cache()


def outputs(server):
    assert all(worker["graphs"] for worker in server.rpc("captured_graphs"))
    return [(server.continuation(prompt, 32), server.logprobs(prompt).tolist()) for prompt in PROMPTS]


def assert_ten_deltas_equal_a_restart(job):
    with job.serve() as server, VLLMSync(server.url, delta=True) as sync:
        assert server.rpc("kernels_tried") == [{"tried": 1}]  # as it loaded
        before = outputs(server)
        assert_exact_after_ten_deltas(sync, job.model, [server], job.trained)
        after = outputs(server)
    assert after != before
    job.assert_as_restarted(after)


def test_a_1_5b_model(tmp_path):
    if torch.get_device_module().mem_get_info()[0] < 24e9:
        pytest.skip("needs 24 GB free")
    assert_ten_deltas_equal_a_restart(Job(tmp_path, "qwen", **models.QWEN_1_5B))


def test_a_mixture_of_experts(tmp_path):
    if torch.xpu.is_available():
        pytest.skip("needs a card on which vLLM keeps the experts as it loads them")
    assert_ten_deltas_equal_a_restart(Job(tmp_path, "moe", **SMALL))


def test_sleep_and_wake(tmp_path):
    job = Job(tmp_path, "qwen", "--enable-sleep-mode", **SMALL)
    with job.serve() as server, VLLMSync(server.url, delta=True) as sync:
        before, steps, modes = outputs(server), models.training_steps(job.model, 1e-5), []
        sync.send(job.model)
        for level in [1, 1, 2, 1, 1] * 2:
            server.post(f"/sleep?level={level}")
            next(steps)
            server.post("/wake_up?tags=weights")
            modes.append(sync.send(job.model).mode)
            assert server.paused  # until its KV cache is back
            server.post("/wake_up?tags=kv_cache")
            assert not server.paused
        assert modes == ["delta", "delta", "dense", "delta", "delta"] * 2  # level 2 discards the weights
        server.post("/sleep?level=1")
        with pytest.raises(UsageError, match="asleep"):
            sync.send(job.model)
        server.post("/wake_up")
        job.model.save_pretrained(job.trained)
        assert not any(server.rpc("differences_from", str(job.trained)))
        after = outputs(server)
    assert after != before
    job.assert_as_restarted(after)


def test_fp8(tmp_path):
    job = Job(tmp_path, "qwen", "--quantization", "fp8", **SMALL)
    with job.serve() as server, VLLMSync(server.url, delta=True) as sync:
        before = outputs(server)
        reports = [sync.send(job.model) for _ in islice(models.training_steps(job.model, 1e-4), 10)]
        job.model.model.layers[1].mlp.down_proj.weight.data[0] += 0.5  # which moves its scale
        reports.append(sync.send(job.model))
        assert {(each.mode, each.verified, *each.fallback) for each in reports[2:]} == {("delta", "weights")}
        job.model.save_pretrained(job.trained)
        assert not any(server.rpc("differences_from", str(job.trained)))
        assert all(server.rpc("differences_from", job.path))
        after = outputs(server)
    assert after != before
    job.assert_as_restarted(after)
