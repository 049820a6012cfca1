"""The NVIDIA inventory, through the real pynvml over a C stand-in for the driver's libraries."""

import os
import subprocess
from pathlib import Path

import pytest

from crosscard.cards import take_inventory
from crosscard.cards.child import Job, run_children
from tests.level_zero.hosts import require_headers

SECOND = "GPU-01000000-0000-0000-0000-000000000000"


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    require_headers()
    folder = tmp_path_factory.mktemp("nvidia")
    for name in ("libnvidia-ml.so.1", "libcuda.so.1"):
        subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / name, Path(__file__).with_name("nvml.c")], check=True)
    return {"PATH": os.defpath, "PYTHONPATH": os.environ.get("PYTHONPATH", ""), "LD_LIBRARY_PATH": str(folder)}


def test_properties_and_a_mask_that_reorders(env):
    inventory = take_inventory("cuda", env | {"CUDA_VISIBLE_DEVICES": "1,0"})
    card = inventory.visible[0]
    assert (card.card, card.name, card.uuid, card.pci) == (1, "NVIDIA H100", SECOND, "0000:d1:00.0")
    assert (card.memory_bytes, card.pcie_generation, card.pcie_lanes) == (80 << 30, 5, None)
    assert card.driver_build == "580.65"
    assert inventory.show([0]) == {"CUDA_VISIBLE_DEVICES": "1"}
    assert run_children([Job("cards.nvml:free_memory", env)], 20)[0].value["0000:d1:00.0"] == 1 << 20


def test_a_mask_of_uuids_is_narrowed_by_uuid(env):
    inventory = take_inventory("cuda", env | {"CUDA_VISIBLE_DEVICES": "GPU-01"})
    assert inventory.show([0]) == {"CUDA_VISIBLE_DEVICES": SECOND}


def test_cuda_is_asked_for_its_order_of_unlike_cards(env):
    inventory = take_inventory("cuda", env | {"TEST_NVML_MIXED": "1", "CUDA_VISIBLE_DEVICES": "0"})
    assert [card.uuid for card in inventory.visible] == [SECOND]
    assert inventory.show([0]) == {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def test_mig_instances_are_cards(env):
    inventory = take_inventory("cuda", env | {"TEST_NVML_MIG": "1", "CUDA_VISIBLE_DEVICES": "MIG-03,MIG-02"})
    assert [(card.card, card.tile) for card in inventory.visible] == [(0, 1), (0, 0)]
    assert inventory.show([1])["CUDA_VISIBLE_DEVICES"].startswith("MIG-02")


@pytest.mark.gpu
def test_the_real_inventory_agrees_with_torch():
    torch = pytest.importorskip("torch")
    if not torch.accelerator.is_available():
        pytest.skip("needs a card")
    device = torch.accelerator.current_accelerator().type
    module = getattr(torch, device)
    expected = [str(module.get_device_properties(index).uuid) for index in range(module.device_count())]
    assert [card.uuid.removeprefix("GPU-") for card in take_inventory(device).together] == expected
