"""`push`, `status` and `verify` against a real model, on a server with an API key and no address set."""

import json
import os
import pty
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from crosscard import UsageError, VLLMSync
from tests.commands import crosscard
from tests.lora.adapters import adapted
from tests.vllm import models
from tests.vllm.serving import BACKEND, PROBE, Served, assert_exact_after_ten_deltas

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]
KEY = "a-key-for-this-test-alone"
CHANGED = ["model.layers.1.mlp.up_proj.weight", "model.layers.29.self_attn.k_proj.weight"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = (*BACKEND, *PROBE, "--dtype", "bfloat16")
    with Served(models.SMOL, tmp_path_factory.mktemp("smol"), *flags, VLLM_API_KEY=KEY) as server:
        yield server


@pytest.fixture(autouse=True)
def environment(server, monkeypatch):
    monkeypatch.delenv("CROSSCARD_ADDRESS", raising=False)
    monkeypatch.setenv("CROSSCARD_SERVER_URL", server.url)
    monkeypatch.setenv("VLLM_API_KEY", KEY)


@pytest.fixture(scope="module")
def changed(tmp_path_factory):
    """The model in several files, with one bit changed in each of two tensors."""
    folder, model = tmp_path_factory.mktemp("changed"), models.load(models.SMOL, torch.bfloat16)
    for name in CHANGED:
        model.get_parameter(name).data.view(torch.int16)[5, 7] ^= 1
    model.save_pretrained(folder, max_shard_size="100MB")
    return folder


def status():
    return json.loads(crosscard("status", "--json").out) | {"age_seconds": None}  # which grows


def test_a_new_server_has_no_version_and_equals_its_model(server, changed):
    assert status().items() >= {"version": None, "paused": False, "route": None, "last_sync": None}.items()
    shown = crosscard("status", "--server", server.url.replace("://", "://me:s3cret@")).out
    assert "the weights that it started with" in shown and "s3cret" not in shown
    assert crosscard("verify", models.SMOL)[:2] == (
        0,
        "Equal: 272 of 272 tensors match the live weights, bit for bit.\n",
    )
    ended = crosscard("verify", changed)
    assert ended.status == 1 and ended.out.split()[-2:] == CHANGED
    assert not any(server.rpc("differences_from", models.SMOL))


def test_a_push_shows_its_progress_and_is_what_the_server_then_holds(server, changed):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "crosscard", "push", changed, "--server", server.url, "--version", "7"]
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as pushing:
        os.close(terminal)
        shown = subprocess.run(["cat"], stdin=screen, capture_output=True, timeout=300).stdout.decode()
    os.close(screen)
    assert pushing.returncode == 0, shown
    assert all(words in shown for words in ("Checking", "Sending", "/269.0 MB", "version 7 is"))
    assert not any(server.rpc("differences_from", str(changed)))
    assert json.loads(crosscard("verify", models.SMOL, "--json").out)["different"] == CHANGED
    assert status().items() >= {"version": 7, "paused": False, "route": "direct", "incomplete": False}.items()
    assert status()["last_sync"]["verified"] == "weights"
    assert "version 8 is" in crosscard("push", models.SMOL).out
    assert crosscard("verify", models.SMOL).status == 0


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"model.norm.weight": torch.ones(5)}, {}, "'model.norm.weight' of shape (5,)"),
        ({"model.norm.weight": None}, {}, "feeds the server's 'model.norm.weight'"),
        ({"model.norm.weight": torch.full((576,), torch.nan)}, {}, "'model.norm.weight' holds nan"),
        ({"model.norm.weight": torch.full((576,), 3.4e38)}, {}, "too large for the server's torch.bfloat16"),
        ({"v_head.weight": torch.ones(1)}, {}, "'v_head.weight'"),
        ({"lm_head.weight": torch.zeros(49152, 576, dtype=torch.bfloat16)}, {}, "differ in the checkpoint"),
        ({}, {"rms_norm_eps": 0.5}, "rms_norm_eps is 0.5 in the checkpoint"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_before_any_write(changed, tmp_path, tensors, config, message):
    *whole, last = sorted(changed.glob("*.safetensors"))
    for file in whole:
        (tmp_path / file.name).symlink_to(file)
    kept = {name: each for name, each in (load_file(last) | tensors).items() if each is not None}
    save_file(kept, tmp_path / last.name)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((changed / "config.json").read_text()) | config))
    before = status()
    ended = crosscard("push", tmp_path)
    assert ended.status == 2 and message in ended.err and "Nothing was written." in ended.err
    assert status() == before


def test_push_and_verify_read_a_compiled_models_pickle_alike(server, changed, tmp_path):
    torch.save(torch.compile(models.load(changed, torch.bfloat16)).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").symlink_to(changed / "config.json")
    assert crosscard("push", tmp_path).status == 0
    assert not any(server.rpc("differences_from", str(changed)))
    assert crosscard("verify", tmp_path).status == 0
    assert crosscard("push", models.SMOL).status == 0


def test_verify_calls_another_model_unequal(tmp_path):
    ended = crosscard("verify", models.save_tiny("tied", tmp_path))
    assert ended.status == 1 and "of another model" in ended.out


def test_an_adapter_is_merged_for_a_server_without_lora_and_a_damaged_one_refused(server, tmp_path):
    model = adapted(models.SMOL, dtype=torch.bfloat16, target_modules=["v_proj"])
    model.save_pretrained(tmp_path / "adapter")
    assert crosscard("verify", tmp_path / "adapter").status == 1
    assert crosscard("push", tmp_path / "adapter").status == 0
    assert crosscard("verify", tmp_path / "adapter").status == 0
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert not any(server.rpc("differences_from", str(tmp_path / "merged")))

    before, file = status(), tmp_path / "adapter" / "adapter_model.safetensors"
    other = models.save_tiny("tied", tmp_path / "other")
    assert "does not fit" in crosscard("push", tmp_path / "adapter", "--base", other).err
    save_file(dict(list(load_file(file).items())[2:]), tmp_path / "partial")
    (tmp_path / "partial").replace(file)
    assert "do not both have" in crosscard("push", tmp_path / "adapter").err
    os.truncate(file, 10_000)
    assert "is truncated" in crosscard("push", tmp_path / "adapter").err
    assert status() == before


def test_a_missing_or_wrong_key_is_named_and_never_shown(server, monkeypatch, caplog):
    model = models.load(models.SMOL)
    monkeypatch.delenv("VLLM_API_KEY")
    with VLLMSync() as sync, pytest.raises(UsageError, match=r"needs an API key\. Set VLLM_API_KEY"):
        sync.check(model)
    with VLLMSync(api_key="wrong-key") as sync, pytest.raises(UsageError, match="refused the API key") as refusal:
        sync.check(model)
    with VLLMSync(api_key=f"{KEY}\n") as sync:
        assert sync.check(model) < 0.1
    assert "wrong-key" not in str(refusal.value) + caplog.text + server.log


def test_ten_deltas_equal_a_fresh_load_and_verify_leaves_their_trainer_connected(server, tmp_path):
    model = models.load(models.SMOL)
    with VLLMSync(delta=True, check="raise") as sync:
        assert_exact_after_ten_deltas(sync, model, [server], tmp_path)
        assert crosscard("verify", tmp_path).status == 0  # saved in float32
        assert status()["last_sync"]["mode"] == "delta"
        assert sync.send(model).mode == "delta"
