"""Which launch settings a card gets. tests/intel shows what Intel's compiler makes of them."""

import sys
from types import SimpleNamespace

import pytest
import torch

from crosscard.sync.codec.triton import launch


def settings(monkeypatch, sub_group_sizes, max_work_group_size=1024):
    card = SimpleNamespace(sub_group_sizes=sub_group_sizes, max_work_group_size=max_work_group_size)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: card)
    return launch.settings_for(torch.device("xpu", 0))


def test_cuda_gets_no_option_of_intels():
    cuda = launch.settings_for(torch.device("cuda", 0))
    assert (cuda.gather, cuda.encode, cuda.for_changes(True)) == (4, 4, {"num_warps": 1})
    kinds = (True, True), (False, False), (False, True)
    assert [cuda.for_blocks(*kind) for kind in kinds] == [{"num_warps": warps} for warps in (4, 8, 8)]


def test_an_intel_card_gets_the_settings_for_its_registers(monkeypatch):
    assert settings(monkeypatch, [16, 32]) == launch.XE2
    assert settings(monkeypatch, [8, 16, 32]) == launch.ALCHEMIST


def test_no_launch_exceeds_a_small_gpus_work_group(monkeypatch):
    assert max(filter(None, settings(monkeypatch, [8, 16, 32], 512))) == 16


@pytest.mark.parametrize(("version", "mode"), [("3.5.1", "large"), ("3.6.0", "256"), ("3.10.0+git1", "256")])
def test_more_registers_are_asked_for_by_the_name_that_triton_knows(monkeypatch, version, mode):
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__=version))
    assert launch.ALCHEMIST.for_blocks(linear=False, wide=True)["grf_mode"] == mode
