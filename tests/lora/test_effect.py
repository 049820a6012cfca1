"""Whether a real vLLM computes with an adapter, over the trainer's base. It has one slot, and Intel's rules."""

import contextlib
import json
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from crosscard import MismatchError, VLLMSync
from tests.commands import crosscard
from tests.lora.adapters import TOKENS, adapted, gap, scores, step
from tests.vllm import models, serving

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]
ADAPTER, BASE = "crosscard-adapter", "crosscard-base"
NEAR, APART = 0.02, 0.06
EVERY_LAYER = "qkv_proj o_proj gate_up_proj down_proj"


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("effect")
    path = models.save_tiny("tied", folder / "model", tie_word_embeddings=False, dtype="bfloat16")
    flags = ["--enable-lora", "--dtype", "bfloat16", "--skip-tokenizer-init", "--max-num-seqs", "3"]
    flags += [*serving.BACKEND, "--worker-extension-cls", "tests.lora.rules.Rules"]
    with serving.Served(path, folder, *flags, address=folder / "sync", **serving.ONE_PROCESS) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.rpc("skip", "", "0")
    with connect(shared_server) as sync:
        sync.send(models.load(shared_server.model))


def connect(server, **options):
    return VLLMSync(server.url, address=server.address, **options)


def untrained(server, **settings):
    """As at the start of any run, it adds nothing."""
    model = adapted(server.model, **settings)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.zero_()
    return model


def quantised(path, dtype=torch.float32, **settings):
    import peft
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    four = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, **settings)
    base = AutoModelForCausalLM.from_pretrained(path, quantization_config=four, dtype=dtype, device_map="cpu")
    return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear"))


@contextlib.contextmanager
def under_load(server, name):
    """Requests overlap throughout, and take every seat. Gives each one's first log-probability."""
    done, seen = threading.Event(), []

    def ask():
        body = {"model": name, "prompt": TOKENS, "max_tokens": 6, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        while not done.is_set():
            reply = server.post("/v1/completions", body | {"return_tokens_as_token_ids": True})
            seen.append(reply["choices"][0]["logprobs"]["token_logprobs"][0])

    with ThreadPoolExecutor(4) as pool:
        asking = [pool.submit(ask) for _ in range(4)]
        try:
            yield seen
        finally:
            done.set()
    for each in asking:
        each.result()


def test_the_adapter_acts_where_only_the_slots_that_vllm_filled_are_served(server):
    model = untrained(server)
    with connect(server, lora="adapter") as sync:
        sync.send(model)
        sync.send(step(model, 0.05))
    assert gap(server, ADAPTER, model) < NEAR < APART < gap(server, BASE, model)


@pytest.mark.parametrize(
    ("layers", "tokens", "told"),
    [
        (EVERY_LAYER, 10**6, r"q_proj.*down_proj' change nothing there.*--enforce-eager"),
        ("qkv_proj", 1, r"q_proj', '[^']*k_proj', '[^']*v_proj' act otherwise when it decodes"),
        ("down_proj", 64, r"for '[^']*down_proj' act otherwise when it decodes"),
    ],
    ids=["compiled out", "in a step of one token", "in a small step"],
)
def test_an_adapter_that_does_not_act_is_refused_before_any_write_or_else_merged(server, layers, tokens, told, caplog):
    server.rpc("skip", layers, str(tokens))
    model, version = untrained(server), server.status()["version"]
    with connect(server, lora="adapter") as sync, pytest.raises(MismatchError, match=told):
        sync.send(model)
    assert server.status()["version"] == version
    with connect(server) as sync:
        sync.send(model)
        sync.send(step(model, 0.05))
        assert sync.check(model) < NEAR
    assert "So it is merged" in caplog.text


def test_an_adapter_that_neither_acts_nor_can_be_merged_is_refused(server):
    server.rpc("skip", "o_proj", "1")
    with connect(server) as sync, pytest.raises(MismatchError, match=r"o_proj' act otherwise.*Nor can it be merged"):
        sync.send(quantised(server.model))


@pytest.mark.parametrize("name", [ADAPTER, None])
def test_on_a_busy_server_a_probe_decodes_alone_and_answers_nobody(server, name):
    server.rpc("skip", "o_proj", "1")
    model = untrained(server, target_modules=["q_proj", "o_proj", "lm_head"])
    with under_load(server, name) as seen, connect(server, lora="adapter") as sync:
        with pytest.raises(MismatchError, match=r"for '[^']*o_proj' act otherwise"):
            sync.send(model)
        listed = [each["id"] for each in server.get("/v1/models")["data"]]
    assert listed == [server.model, ADAPTER, BASE]
    assert len(seen) > 4 and max(seen) - min(seen) < NEAR


def test_the_check_scores_on_a_busy_server(server):
    model = step(adapted(server.model, target_modules=["q_proj", "lm_head"]))
    with connect(server) as sync:
        sync.send(model)
        with under_load(server, None):
            assert max(sync.check(model) for _ in range(3)) < NEAR


def test_a_proof_that_a_pause_put_off_is_made_once_the_server_runs(server):
    server.rpc("skip", "o_proj", "1")
    model = untrained(server)
    server.post("/pause")
    with connect(server) as sync:
        with pytest.raises(MismatchError, match=r"o_proj' act otherwise.*stays paused"):
            sync.send(model)
        sync.send(step(model, 0.05))
        assert sync.model_name == server.model
        assert sync.check(model) < NEAR


def test_after_a_failed_check_the_server_answers_nothing_until_a_sync_is_right(server):
    model = models.load(server.model)
    hook = model.lm_head.register_forward_hook(lambda module, inputs, logits: 2 * logits)
    with connect(server) as sync:
        with pytest.raises(MismatchError, match="does not run the trainer's policy"):
            sync.send(model)
        server.post("/resume")
        with pytest.raises((TimeoutError, urllib.error.URLError)):
            server.generate(TOKENS, 1, timeout=2)
        status = json.loads(crosscard("status", "--json", "--server", server.url).out)
        assert status["paused"] and "does not run" in status["failed_check"]
        hook.remove()
        sync.send(model)
    assert gap(server, server.model, model) < NEAR


def test_nothing_of_an_adapter_lingers_under_whole_weights(server):
    base = models.load(server.model)
    with connect(server) as sync:
        sync.send(step(adapted(server.model, target_modules=["q_proj", "lm_head"]), 0.1))
        assert gap(server, ADAPTER, base) > APART
        sync.send(base)
    assert max(gap(server, name, base) for name in (server.model, ADAPTER)) < NEAR


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_qlora_on_the_servers_checkpoint_is_accepted(server, dtype):
    model = quantised(server.model, dtype, bnb_4bit_use_double_quant=True)
    with connect(server) as sync:
        for _ in range(2):
            assert sync.send(step(model)).repaired == ()
        assert sync.model_name == ADAPTER


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.embed_tokens.weight"])
def test_qlora_on_a_checkpoint_that_differs_by_less_than_its_own_error_is_refused(server, name, tmp_path):
    other, before = models.load(server.model, torch.bfloat16), scores(server, server.model)
    changed = other.get_parameter(name).data[slice(100, 102) if "embed" in name else slice(None)]
    changed += changed.std() * (0.5 if "embed" in name else 0.02) * torch.randn_like(changed)
    other.save_pretrained(tmp_path)
    with connect(server) as sync, pytest.raises(MismatchError, match=rf"base is not the trainer's: '{name}' are not"):
        sync.send(quantised(tmp_path))
    assert torch.equal(scores(server, server.model), before)


def test_a_change_to_a_quantised_base_is_refused_until_it_is_undone(server):
    model = quantised(server.model, torch.bfloat16).train()
    with connect(server) as sync:
        for _ in range(2):  # bitsandbytes may pack its weights in the first check
            sync.send(model)
        codes = model.get_base_model().model.layers[0].mlp.down_proj.weight.data.view(-1)
        codes[-1] ^= 1
        for _ in range(2):
            with pytest.raises(MismatchError, match=r"down_proj\.weight' were changed in the trainer"):
                sync.send(model)
        codes[-1] ^= 1
        sync.send(model)
