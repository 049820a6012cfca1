"""Adapters as people have them on disk. These need PEFT, and no server."""

import shutil

import pytest
import torch

from crosscard import UsageError
from crosscard.checkpoint.adapter import load_adapter
from tests.lora.adapters import adapted
from tests.vllm import models

pytestmark = pytest.mark.vllm
TOKENS = torch.tensor([[1, 2, 3]])


@pytest.fixture
def model(tmp_path):
    return adapted(str(models.save_tiny("tied", tmp_path / "base")), target_modules=["v_proj"]).eval()


def assert_loads(model, path, base=None):
    assert torch.equal(load_adapter(path, base)(TOKENS).logits, model(TOKENS).logits)


def test_a_pickled_adapter(model, tmp_path):
    model.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    assert_loads(model, tmp_path / "adapter")
    (tmp_path / "adapter" / "adapter_model.safetensors").write_text("stale")
    assert_loads(model, tmp_path / "adapter" / "adapter_model.bin")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_that_windows_saved(model, tmp_path, encoding):
    model.save_pretrained(tmp_path / "adapter")
    for file in tmp_path.glob("*/*config.json"):
        file.write_text(file.read_text(), encoding, newline="\r\n")
    assert_loads(model, tmp_path / "adapter")


def test_a_wrong_setting_is_not_blamed_on_the_base(model, tmp_path):
    model.save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter" / "adapter_config.json"
    file.write_text(file.read_text().replace('"LORA"', '"LOAR"'))
    with pytest.raises(UsageError, match=r"PEFT cannot read .*adapter_config\.json.*LOAR"):
        load_adapter(file, None)


def test_an_adapter_that_lies_beside_its_base_acts_once(model, tmp_path):
    model.save_pretrained(tmp_path / "adapter")
    shutil.copytree(tmp_path / "adapter", tmp_path / "base", dirs_exist_ok=True)
    assert_loads(model, tmp_path / "base" / "adapter_config.json")
    assert_loads(model, tmp_path / "base", str(tmp_path / "base" / "model.safetensors"))
