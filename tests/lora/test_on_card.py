"""Adapters into vLLM's default mode, compiled and with graphs."""

import json

import pytest
import torch

from crosscard import VLLMSync
from crosscard.http_client import request
from tests.lora.adapters import TOKENS, adapted, gap, scores, step
from tests.vllm import models, serving

pytestmark = [pytest.mark.gpu, pytest.mark.vllm, pytest.mark.timeout(900)]
SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "initializer_range": 0.05}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pytest.importorskip("vllm")
    pytest.importorskip("peft")
    folder = tmp_path_factory.mktemp("lora")
    path = models.save_tiny("qwen", folder / "model", **SMALL)
    flags = ("--enable-lora", "--max-lora-rank", "16", "--dtype", "bfloat16", "--skip-tokenizer-init")
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with serving.Served(
        path, folder, *serving.BACKEND, *serving.PROBE, *flags, address=folder / "sync", on_card=True, **variables
    ) as server:
        assert all(worker["graphs"] for worker in server.rpc("captured_graphs"))
        yield server


def decoded_gap(server, name, model):
    """Of tokens that the server decodes, which it does by replaying graphs."""
    body = {"model": name, "prompt": TOKENS, "max_tokens": 16, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    reply = server.post("/v1/completions", body | {"return_tokens_as_token_ids": True})["choices"][0]["logprobs"]
    tokens = TOKENS + [int(token.rpartition(":")[2]) for token in reply["tokens"]]
    return float((models.logprobs(model, tokens)[-16:] - torch.tensor(reply["token_logprobs"])).abs().mean())


def test_graphs_read_each_version_and_it_comes_back_from_an_eviction(server, tmp_path):
    model = adapted(server.model, r=8, lora_alpha=16).to(torch.accelerator.current_accelerator())
    with VLLMSync(server.url, address=server.address, check="raise") as sync:
        for _ in range(3):
            stale = gap(server, sync.model_name, step(model, 0.05))
            assert sync.send(model).verified == "weights"
            assert max(gap(server, sync.model_name, model), decoded_gap(server, sync.model_name, model)) < stale / 4
        model.save_pretrained(tmp_path)
        loading = json.dumps({"lora_name": "file", "lora_path": str(tmp_path)}).encode()  # into the one slot
        assert request("POST", f"{server.url}/v1/load_lora_adapter", 60, json=loading).status == 200
        assert (scores(server, "file") - scores(server, sync.model_name)).abs().mean() < stale / 4


def test_qlora(server):
    pytest.importorskip("bitsandbytes")
    import peft
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    base = AutoModelForCausalLM.from_pretrained(server.model, quantization_config=settings, device_map={"": 0})
    model = step(peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")), 0.1)
    with VLLMSync(server.url, address=server.address, check="raise") as sync:
        sync.send(model)
        assert gap(server, sync.model_name, model) < gap(server, "crosscard-base", model) / 2
