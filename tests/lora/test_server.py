"""Adapters into a real fp32 vLLM with --enable-lora, on two tensor-parallel workers that share one key-value head."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from crosscard import MismatchError, ResourceError, UsageError, VLLMSync
from crosscard.integrations.peft.adapter import Adapter
from crosscard.sync.weights import manifest_of
from crosscard.trainer import effect
from tests.commands import crosscard
from tests.lora.adapters import TOKENS, adapted, gap, next_token, scores, step
from tests.vllm import models, serving

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]
ADAPTER, BASE = "crosscard-adapter", "crosscard-base"
OTHERS = ["first", "second", "third"]
DIFFERENCE = "sampling/sampling_logp_difference/mean"
EQUAL, APART = 1e-4, 1e-2


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    path = models.save_tiny("tied", folder / "model", tokenizer=True, num_key_value_heads=1)
    for seed, name in enumerate(OTHERS, 100):
        adapted(path, seed, r=8).save_pretrained(folder / name)
    flags = ["--enable-lora", "--max-lora-rank", "8", "--max-loras", "2", "--max-cpu-loras", "3", "--lora-modules"]
    flags += [*(f"{name}={folder / name}" for name in OTHERS), "--tensor-parallel-size", "2", "--dtype", "float32"]
    with serving.Served(path, folder, *serving.BACKEND, *flags, address=folder / "sync") as server:
        yield server


@pytest.fixture(autouse=True)
def proof_only_where_marked(request, monkeypatch):
    """Each of its hundred steps is slow on two workers that share two cores."""
    if "with_proof" not in request.fixturenames:
        monkeypatch.setattr(effect, "disproof", lambda *_: None)


@pytest.fixture
def with_proof():
    """Has the server prove that an adapter acts, as it does outside these tests."""


@pytest.fixture
def sync(server):
    with VLLMSync(server.url, address=server.address, check="raise") as sync:
        yield sync


@pytest.fixture
def base_put_back(server):
    yield
    with VLLMSync(server.url, address=server.address) as sync:
        sync.send(models.load(server.model))


def test_only_the_adapter_travels_and_the_base_is_still_served(server, sync):
    model, base, prompt = adapted(server.model), models.load(server.model), list(range(3, 203))
    assert sync.model_name == ADAPTER
    seen = set()
    for version in 1, 2, 3:
        send = sync.send if version < 3 else lambda *given, **named: sync.send_async(*given, **named).result()
        report = send(step(model), version=version)
        assert (report.version, report.verified, report.staged, report.repaired) == (version, "weights", True, ())
        assert report.dense_bytes == sum(each.nbytes for each in model.parameters() if each.requires_grad)
        assert gap(server, sync.model_name, model) < EQUAL < APART < gap(server, BASE, model)
        expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max().item()
        assert next_token(server, ADAPTER, prompt) == pytest.approx(expected, abs=1e-3)
        seen.add(round(expected, 3))
    assert len(seen) == 3
    assert max(gap(server, BASE, base), gap(server, server.model, model), gap(server, None, model)) < EQUAL
    assert sync.check(model) < EQUAL < APART < sync.check(step(model))


@pytest.mark.parametrize(
    "settings",
    [
        {"r": 8, "use_rslora": True, "rank_pattern": {"k_proj": 1, "down_proj": 3}, "alpha_pattern": {"up_proj": 5}},
        {"r": 2, "target_modules": ["v_proj", "up_proj"]},  # nothing of the last may be left
        {"target_modules": ["embed_tokens", "lm_head"]},  # over a tied base
    ],
    ids=["patterns", "parts of packed layers", "both ends"],
)
def test_each_kind_of_plain_lora(server, sync, settings):
    model = adapted(server.model, **settings)
    sync.send(model)
    assert gap(server, ADAPTER, model) < EQUAL < APART < gap(server, BASE, model)


@pytest.mark.usefixtures("base_put_back")
def test_it_follows_what_the_model_computes(server, sync):
    model = adapted(server.model)
    compiled = torch.compile(model, backend="eager")
    sync.send(compiled)
    model.merge_adapter()
    sync.send(compiled)
    assert gap(server, sync.model_name, model) < EQUAL
    model.unmerge_adapter()
    with model.disable_adapter():
        sync.send(model)
        assert gap(server, sync.model_name, models.load(server.model)) < EQUAL
    model.add_adapter("next", type(model.peft_config["default"])(r=2, target_modules=["o_proj"]))
    model.set_adapter("next")
    sync.send(step(model, 0.1))
    assert sync.model_name == ADAPTER
    assert gap(server, ADAPTER, model) < EQUAL < APART < gap(server, BASE, model)


@pytest.mark.usefixtures("with_proof")
def test_the_proof_passes_on_shards_of_each_kind_of_layer_and_spares_other_adapters_files(server, sync):
    folder, (before, *_) = Path(server.model).with_name("first"), [scores(server, name) for name in OTHERS]
    folder.rename(folder.with_name("gone"))
    try:
        sync._muster()
        model = adapted(server.model, target_modules=["k_proj", "down_proj", "embed_tokens", "lm_head"])
        assert effect.disproof(sync._fleet.members[0], Adapter(model, str).shapes, TOKENS) is None
        assert torch.allclose(scores(server, "first"), before, atol=EQUAL)
    finally:
        folder.with_name("gone").rename(folder)


def test_no_eviction_brings_back_an_old_version(server, sync):
    model, others = adapted(server.model), {name: scores(server, name) for name in OTHERS}
    for evicting in OTHERS[:2], OTHERS, OTHERS[:1], OTHERS[::-1]:  # from its slot, from the host too, or not at all
        sync.send(step(model))
        for _ in range(2):
            for name in evicting:
                assert torch.allclose(scores(server, name), others[name], atol=EQUAL)
            assert gap(server, ADAPTER, model) < EQUAL
        for name in evicting:  # so that the next sync finds it gone
            scores(server, name)


def test_what_the_server_cannot_hold_is_refused_before_any_write(server, sync, tmp_path):
    held = adapted(server.model)
    sync.send(held)
    deeper = models.save_tiny("tied", tmp_path / "deeper", num_key_value_heads=1, num_hidden_layers=3)
    wider = models.save_tiny("tied", tmp_path / "wider", num_key_value_heads=1, intermediate_size=256)
    narrower = models.save_tiny("tied", tmp_path / "narrower", num_key_value_heads=1, intermediate_size=96)
    for model, complaint in [
        (adapted(server.model, rank_pattern={"o_proj": 9}), r"rank 9 in '.*o_proj'.* --max-lora-rank is 8"),
        (adapted(deeper), r"takes no adapter for 'model\.layers\.2\."),
        (adapted(wider, target_modules=["down_proj"]), r"'.*down_proj' takes 256 inputs, and the server's layer 128"),
        (adapted(narrower, target_modules=["up_proj"]), r"'.*up_proj.*' has the shape \[96, 4\]"),
    ]:
        with pytest.raises(MismatchError, match=complaint) as refusal:
            sync.send(model)
        assert not refusal.value.weights_touched
    broken = adapted(server.model)
    with torch.no_grad():
        next(each for each in broken.parameters() if each.requires_grad)[0, 0] = torch.nan
    with pytest.raises(UsageError, match="NaN"):
        sync.send(broken)
    with (
        VLLMSync(server.url, address=server.address, lora="adapter") as strict,
        pytest.raises(UsageError, match=r"alone: .*Dora"),
    ):
        strict.send(adapted(server.model, use_dora=True))
    assert not server.paused
    assert gap(server, ADAPTER, held) < EQUAL


def new_rows(model):
    model.get_input_embeddings().weight.data[100:120].normal_(0, 0.1)  # which no version counter shows
    return model


@pytest.mark.usefixtures("base_put_back")
def test_what_differs_of_the_base_goes_with_the_adapter_once_and_again_when_it_changes(server, sync):
    model, layer = new_rows(adapted(server.model)), "model.layers.1.self_attn"
    size = sum(each.nbytes for each in model.parameters() if each.requires_grad)
    report = sync.send(model)
    assert report.repaired == ("model.embed_tokens.weight", "lm_head.weight")
    assert report.dense_bytes == size + model.get_input_embeddings().weight.nbytes
    assert (report.verified, sync.model_name) == ("weights", ADAPTER)
    assert gap(server, ADAPTER, model) < EQUAL
    report = sync.send(step(model))
    assert (report.repaired, report.dense_bytes) == ((), size)
    model.get_base_model().get_submodule(layer).k_proj.weight.data[3] += 0.5
    assert gap(server, ADAPTER, model) > APART
    assert sync.send_async(model).result().repaired == tuple(f"{layer}.{each}_proj.weight" for each in "qkv")
    assert gap(server, ADAPTER, model) < EQUAL


@pytest.mark.usefixtures("base_put_back")
@pytest.mark.parametrize("earlier", ["full", "merge"])
def test_what_an_earlier_run_did_to_the_base_is_put_right(server, sync, earlier):
    with VLLMSync(server.url, address=server.address, lora="merge") as first:
        first.send(step(models.load(server.model)) if earlier == "full" else adapted(server.model, seed=1))
    model = adapted(server.model)
    assert ("model.norm.weight" in sync.send(model).repaired) == (earlier == "full")
    assert sync.model_name == ADAPTER
    assert max(gap(server, ADAPTER, model), gap(server, BASE, models.load(server.model))) < EQUAL


@pytest.mark.usefixtures("base_put_back")
def test_a_frozen_tensor_that_changes_reaches_a_server_that_takes_merges(server):
    model = adapted(server.model)
    with VLLMSync(server.url, address=server.address, lora="merge", check=None) as sync:
        sync.send(model)
        assert sync.send(new_rows(step(model, 1e-4))).repaired == ()
    assert gap(server, server.model, model) < EQUAL


@pytest.mark.usefixtures("base_put_back")
def test_push_sends_and_verify_compares_the_embeddings_saved_with_an_adapter(server, tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSCARD_ADDRESS", server.address)
    monkeypatch.setenv("CROSSCARD_SERVER_URL", server.url)
    model = adapted(server.model)
    model.save_pretrained(tmp_path / "bare")
    new_rows(model).save_pretrained(tmp_path / "saved", save_embedding_layers=True)
    assert crosscard("push", tmp_path / "saved").status == 0
    assert gap(server, ADAPTER, model) < EQUAL
    assert [crosscard("verify", tmp_path / name).status for name in ("saved", "bare")] == [0, 1]


def test_other_adapters_survive_both_kinds_of_sync_without_their_files(server, sync):
    folder, base, before = Path(server.model).with_name("first"), models.load(server.model), scores(server, "first")
    folder.rename(folder.with_name("gone"))
    try:
        sync.send(adapted(server.model))
        assert torch.allclose(scores(server, "first"), before, atol=EQUAL)
        sync.send(base)
        assert torch.allclose(scores(server, "first"), before, atol=EQUAL)
    finally:
        folder.with_name("gone").rename(folder)
    assert sync.model_name == server.model
    assert gap(server, ADAPTER, base) < EQUAL  # the adapter's name still gives what was last sent


def test_a_saved_adapter_is_pushed_alone_and_verified_in_its_slot_or_out_of_it(server, tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSCARD_ADDRESS", server.address)
    monkeypatch.setenv("CROSSCARD_SERVER_URL", server.url)
    model = adapted(server.model)
    model.save_pretrained(tmp_path / "pushed")
    assert f'ask for the model "{ADAPTER}"' in crosscard("push", tmp_path / "pushed").out
    assert gap(server, ADAPTER, model) < EQUAL < APART < gap(server, BASE, model)
    assert json.loads(crosscard("status", "--json").out).items() >= {"route": "adapter", "adapter": ADAPTER}.items()
    model.get_base_model().model.layers[1].mlp.down_proj.lora_A["default"].weight.data[0, -1] += 1
    model.save_pretrained(tmp_path / "changed")
    for evicting in [], OTHERS:
        for name in evicting:
            scores(server, name)
        assert crosscard("verify", tmp_path / "pushed").status == 0
        found = json.loads(crosscard("verify", tmp_path / "changed", "--json").out)
        assert (found["equal"], found["different"]) == (False, ["model.layers.1.mlp.down_proj.lora_A"])
    for settings in {"r": 2}, {"target_modules": ["q_proj"]}:
        adapted(server.model, **settings).save_pretrained(tmp_path / "other")
        assert crosscard("verify", tmp_path / "other").status == 1
    status, said, _ = crosscard("verify", server.model)
    assert status == 2 and "the adapter was not compared" in said


@pytest.mark.usefixtures("base_put_back")
def test_what_is_more_than_an_adapter_is_merged(server, sync, caplog):
    sync.send(adapted(server.model))
    model = adapted(server.model, use_dora=True)
    sync.send(model)
    assert "cannot be sent alone" in caplog.text
    assert sync.model_name == server.model
    assert max(gap(server, name, model) for name in (server.model, ADAPTER)) < EQUAL
    plain = adapted(server.model)  # which must not be added to the merged one
    sync.send(plain)
    assert sync.model_name == ADAPTER
    assert gap(server, ADAPTER, plain) < EQUAL


@pytest.mark.usefixtures("base_put_back", "unstaged")
def test_an_adapter_brings_the_whole_base_to_a_server_with_half_of_one(server, sync):
    weights = models.load(server.model).state_dict()

    def broken():
        yield from list(reversed(weights.items()))[:-1]  # out of order, so each is sent at once
        raise torch.OutOfMemoryError

    with pytest.raises(ResourceError) as failure:
        sync.send(broken(), manifest_of(weights))
    assert failure.value.weights_touched
    assert server.paused
    model = adapted(server.model)
    assert set(sync.send(model).repaired) == weights.keys()
    assert gap(server, ADAPTER, model) < EQUAL


def test_an_adapter_brings_back_a_base_that_a_sleep_discarded(server, sync):
    model = adapted(server.model)
    sync.send(model)
    for level in 1, 2:
        server.post(f"/sleep?level={level}")
        with pytest.raises(UsageError, match="asleep"):
            sync.send(model)
        server.post("/wake_up")
        if level == 1:
            assert gap(server, ADAPTER, model) < EQUAL
    assert "model.norm.weight" in sync.send(model).repaired
    assert gap(server, ADAPTER, model) < EQUAL


def run(server, *arguments):
    variables = serving.environment(CROSSCARD_SERVER_URL=server.url, CROSSCARD_ADDRESS=server.address)
    ended = subprocess.run([sys.executable, *arguments], env=variables, capture_output=True, text=True, timeout=800)
    assert ended.returncode == 0, ended.stderr[-6000:]


@pytest.mark.wide
def test_a_sharded_model(server):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    run(server, *torchrun, "--master-port", str(serving.free_port()), "-m", "tests.lora.sharded", server.model)


def test_grpo_samples_from_the_trainers_policy_in_both_modes_and_not_from_a_stale_or_wrong_adapter(server, tmp_path):
    run(server, "-m", "tests.lora.grpo", "any", server.model, str(tmp_path), "--without-vllm")
    logs = json.loads((tmp_path / "logs.json").read_text())
    gaps = {name: [each[DIFFERENCE] for each in steps] for name, steps in logs.items()}
    print(gaps)
    for mode in "auto", "merge":
        assert [each < 1e-3 for each in gaps[f"{mode} nullcontext"]] == [True] * 3
        for fault in "stale", "wrong":  # the first version has learnt nothing
            assert [each < 1e-3 for each in gaps[f"{mode} {fault}"]] == [True, False, False]
    assert (
        20 * logs["auto nullcontext"][0]["crosscard/wire_bytes"] < logs["merge nullcontext"][0]["crosscard/wire_bytes"]
    )
