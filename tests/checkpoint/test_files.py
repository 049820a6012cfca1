"""Checkpoints as people have them on disk, whole or not."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

from crosscard import UsageError
from crosscard.checkpoint import files
from crosscard.checkpoint.files import Checkpoint
from crosscard.checkpoint.locate import locate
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
def test_shards_are_read_through_their_index_and_not_a_stale_file(folder, mapped, monkeypatch):
    monkeypatch.setattr(files, "_MAPPED_BYTES", mapped)
    save_file({"a": torch.zeros(2, 3)}, folder / "model.safetensors")
    assert_holds_the_weights(folder)
    assert_holds_the_weights(folder / INDEX)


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
    status, _, error = crosscard(command, folder, "--server", f"127.0.0.1:{free_port()}")
    assert status == 2 and "is truncated" in error


@pytest.mark.parametrize("arguments", [["push", "."], ["verify", "."], ["status"]])
def test_a_command_with_no_server_says_how_to_name_one(arguments, monkeypatch):
    monkeypatch.delenv("CROSSCARD_SERVER_URL", raising=False)
    assert "Give --server URL" in crosscard(*arguments).err
