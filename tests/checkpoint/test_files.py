"""Checkpoints as people have them on disk, whole or not."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

from crosscard import UsageError
from crosscard.checkpoint import files
from crosscard.checkpoint.files import Checkpoint
from crosscard.checkpoint.locate import is_adapter, locate
from crosscard.cli import status
from tests.commands import crosscard
from tests.ports import free_port

INDEX = "model.safetensors.index.json"
SHARDS = {
    "model-00001-of-00002.safetensors": {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(3, dtype=torch.bfloat16)},
    "model-00002-of-00002.safetensors": {"c": torch.tensor(7), "empty": torch.ones(0, 2)},
}
FIRST, SECOND = SHARDS
WEIGHTS = SHARDS[FIRST] | SHARDS[SECOND]


@pytest.fixture
def folder(tmp_path):
    for file, tensors in SHARDS.items():
        save_file(tensors, tmp_path / file)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {name: file for file in SHARDS for name in SHARDS[file]}}))
    return tmp_path


def assert_holds_the_weights(path):
    checkpoint = Checkpoint(locate(str(path)))
    torch.testing.assert_close(dict(checkpoint.stream()), WEIGHTS, rtol=0, atol=0)
    assert [spec[:3] for spec in checkpoint.manifest] == [(n, t.dtype, t.shape) for n, t in checkpoint.stream()]


@pytest.mark.parametrize("mapped", [1, 1 << 20])
def test_shards_are_read_through_their_index(folder, mapped, monkeypatch):
    monkeypatch.setattr(files, "_MAPPED_BYTES", mapped)
    assert_holds_the_weights(folder)
    assert_holds_the_weights(folder / INDEX)


@pytest.mark.parametrize("sizes", [("1KB", "1GB"), ("1GB", "1KB")], ids=["then whole", "then in shards"])
def test_a_folder_that_was_saved_twice_never_gives_the_older_model(sizes, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    for size in sizes:
        model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=8, n_embd=8, n_layer=1, n_head=1))
        model.save_pretrained(tmp_path, max_shard_size=size)
    assert (tmp_path / INDEX).exists() and (tmp_path / "model.safetensors").exists()
    if size == "1KB":
        with pytest.raises(UsageError, match=f"holds the model twice.*{INDEX} or .*model.safetensors"):
            Checkpoint(tmp_path)
    checkpoint = Checkpoint(tmp_path / INDEX if size == "1KB" else tmp_path)
    assert torch.equal(checkpoint["transformer.wte.weight"], model.transformer.wte.weight)


def test_the_names_of_a_compiled_model_are_those_that_a_sync_sends(tmp_path):
    save_file({f"_orig_mod.{name}": each for name, each in WEIGHTS.items()}, tmp_path / "model.safetensors")
    assert_holds_the_weights(tmp_path)
    for excluded in "a", "_orig_mod.a":
        assert set(Checkpoint(tmp_path, excluded.__ne__)) == {"b", "c", "empty"}


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_weights_are_read_whole_or_in_shards(tmp_path, zipped):
    for file, tensors in SHARDS.items():
        torch.save(tensors, tmp_path / f"{file}.bin", _use_new_zipfile_serialization=zipped)
    homes = {name: f"{file}.bin" for file in SHARDS for name in SHARDS[file]}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_holds_the_weights(tmp_path)
    (file := tmp_path / "whole" / "pytorch_model.bin").parent.mkdir()
    torch.save(WEIGHTS | {"a": torch.nn.Parameter(WEIGHTS["a"])}, file, _use_new_zipfile_serialization=zipped)
    assert_holds_the_weights(file.parent)
    assert_holds_the_weights(file)
    whole = file.read_bytes()
    for size in range(0, len(whole), 7):
        file.write_bytes(whole[:size])
        with pytest.raises(UsageError, match=rf"\({size:,} bytes\) is truncated"):
            Checkpoint(file)


def test_a_pickle_runs_no_code_and_must_hold_tensors_alone(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for held, message in ({"a": Code()}, "no pickle of tensors alone"), ({"model": WEIGHTS}, "holds 'model'"):
        torch.save(held, tmp_path / "pytorch_model.bin")
        with pytest.raises(UsageError, match=message):
            Checkpoint(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_folder_with_an_adapter_and_a_model_must_say_which(folder):
    (folder / "adapter_config.json").write_text("{}")
    for command in "push", "verify":
        ended = crosscard(command, folder, "--server", f"127.0.0.1:{free_port()}")
        assert f"mean: {folder / 'adapter_config.json'} or {folder / INDEX}." in ended.err
    assert is_adapter(locate(str(folder / "adapter_config.json"))) and is_adapter(folder, has_base=True)
    assert not is_adapter(locate(str(folder / INDEX)))


@pytest.mark.parametrize(
    ("wire", "shown"), [(229_800, "131.1 kB of weights"), (9_000, "131.1 kB of weights sent as 9.0 kB")]
)
def test_status_gives_the_size_sent_only_where_it_is_a_saving(wire, shown):
    assert status.sizes(131_100, wire) == shown


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_windows_saved(folder, encoding):
    (folder / INDEX).write_text((folder / INDEX).read_text() + "\r\n", encoding)
    assert_holds_the_weights(folder)


def test_with_no_index_other_files_in_the_folder_are_left_alone(folder):
    (folder / INDEX).unlink()
    (folder / f"._{FIRST}").write_bytes(b"\0\5\26\7")
    save_file({"other": torch.ones(1)}, folder / "consolidated.safetensors")
    assert_holds_the_weights(folder)


def test_a_file_is_refused_wherever_it_was_cut(folder):
    whole = (folder / FIRST).read_bytes()
    for size in range(len(whole)):
        (folder / FIRST).write_bytes(whole[:size])
        with pytest.raises(UsageError, match=rf"{FIRST} \({size} bytes\) is truncated"):
            Checkpoint(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / SECOND).unlink(), f"{SECOND} is missing"),
        (lambda folder: (folder / SECOND).write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda folder: save_file({"c": torch.ones(1)}, folder / SECOND), "lacks 'empty', which its index lists"),
        (lambda folder: save_file(WEIGHTS, folder / SECOND), "'a' is in both"),
        (lambda folder: (folder / INDEX).write_text('{"weight_map": {"a": "mod'), f"{INDEX} is damaged"),
        (lambda folder: (folder / INDEX).write_text("[]"), f"{INDEX} is damaged"),
        (lambda folder: (folder / INDEX).write_text('{"weight_map": {"a": "../x"}}'), "outside its folder"),
        (lambda folder: (folder / INDEX).write_text('{"weight_map": {}}'), "no tensors"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(folder, damage, message):
    damage(folder)
    with pytest.raises(UsageError, match=message):
        Checkpoint(folder)


def test_a_file_that_is_saved_again_meanwhile_is_refused(folder):
    checkpoint = Checkpoint(folder)
    save_file(SHARDS[SECOND], folder / "new")
    os.replace(folder / "new", folder / SECOND)
    with pytest.raises(UsageError, match="changed while it was read"):
        dict(checkpoint.stream())


def test_a_trainers_output_folder_is_answered_with_its_checkpoints(tmp_path):
    with pytest.raises(UsageError, match="save_pretrained"):
        Checkpoint(tmp_path)
    (tmp_path / "checkpoint-50").mkdir()
    save_file(WEIGHTS, tmp_path / "checkpoint-50" / "model.safetensors")
    with pytest.raises(UsageError, match="Name a folder in it: checkpoint-50"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize("typed", ["", "./gone", "/gone", "~/gone-folder", "out/gone", "a/b/c"])
def test_a_mistyped_path_is_not_sent_to_a_hub(typed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    with pytest.raises(UsageError, match="There is no"):
        locate(typed)


@pytest.mark.parametrize("command", ["push", "verify"])
def test_a_command_refuses_a_truncated_file_before_it_needs_a_server(folder, command):
    (folder / FIRST).write_bytes((folder / FIRST).read_bytes()[:-1])
    ended = crosscard(command, folder, "--server", f"127.0.0.1:{free_port()}")
    assert ended.status == 2 and "is truncated" in ended.err


@pytest.mark.parametrize("arguments", [["push", "."], ["verify", "."], ["status"]])
def test_a_command_with_no_server_says_how_to_name_one(arguments, monkeypatch):
    monkeypatch.delenv("CROSSCARD_SERVER_URL", raising=False)
    assert "Give --server URL" in crosscard(*arguments).err
