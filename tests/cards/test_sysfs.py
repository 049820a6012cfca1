"""The kernel's side of the inventory, over a folder shaped like sysfs."""

import os

import pytest

from crosscard.cards import sysfs, take_inventory
from tests.level_zero.hosts import Gpu, Host

ARC = "0000:03:00.0"


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name.rstrip("_")).write_text(f"{text}\n")
    return folder


@pytest.fixture
def arc(tmp_path, monkeypatch):
    """An Arc card behind the switch on its own board, in a PCIe 3.0 slot."""
    slot = write(tmp_path / "pci0000:00/0000:00:01.0", vendor="0x1022", max_link_speed="8.0 GT/s PCIe")
    board = write(slot / "0000:01:00.0", vendor="0x8086", max_link_speed="16.0 GT/s PCIe", current_link_width=4)
    gpu = write(
        board / "0000:02:01.0" / ARC,
        vendor="0x8086",
        class_="0x030000",
        numa_node=1,
        max_link_speed="2.5 GT/s PCIe",
        current_link_width=1,
        resource="0x0 0x0 0x0\n0x4000000000 0x43ffffffff 0x14220c",
    )
    write(gpu / "drm", card1="", controlD65="", renderD129="")
    (gpu / "driver").symlink_to(write(tmp_path / "drivers/xe"))
    (write(tmp_path / "bus") / ARC).symlink_to(gpu)
    monkeypatch.setattr(sysfs, "PCI_DEVICES", tmp_path / "bus")
    monkeypatch.setattr(sysfs, "DRI", write(tmp_path / "dri", renderD129=""))
    return gpu


def test_a_card_gets_its_nodes_and_the_link_of_its_slot(arc):
    inventory = take_inventory("xpu", Host((Gpu(3),)).env())
    [card] = inventory.cards
    assert [os.path.basename(node) for node in card.drm_nodes] == ["card1", "renderD129"]
    assert (card.numa_node, card.pcie_generation, card.pcie_lanes, inventory.problems) == (1, 3, 4, ())


def test_a_card_that_the_runtime_does_not_list_is_named(arc):
    [problem] = take_inventory("xpu", Host((Gpu(7),)).env()).problems
    assert (problem.id, problem.minor) == ("no-device", False)
    assert f"{ARC}: the runtime does not list it" in problem.text


def test_a_driver_that_crashes_does_not_hide_the_kernels_cards(arc):
    [problem] = take_inventory("xpu", Host((Gpu(3),), "abort").env()).problems
    assert problem.text.endswith(f'example.cpp". The kernel has Intel GPUs at {ARC}.')


def test_a_loader_that_cannot_be_loaded(arc, tmp_path):
    broken = write(tmp_path / "lib", **{"libze_loader.so.1": ""})
    [problem] = take_inventory("xpu", {"LD_LIBRARY_PATH": str(broken)}).problems
    assert "the Level Zero loader is missing" in problem.text


def test_an_idle_integrated_gpu_is_no_fault(arc):
    (sysfs.PCI_DEVICES / ARC).rename(sysfs.PCI_DEVICES / "0000:00:02.0")
    assert [problem.minor for problem in take_inventory("xpu", Host(()).env()).problems] == [True]


def test_reasons_that_the_kernel_shows(arc, monkeypatch):
    assert sysfs.why_unseen(ARC) is None
    write(arc, resource="0x80000000 0x8fffffff 0x14220c")
    assert "BAR is only 256 MiB" in sysfs.why_unseen(ARC)
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # Root may open anything.
    assert "no permission" in sysfs.why_unseen(ARC)
    (sysfs.DRI / "renderD129").unlink()
    assert "--device" in sysfs.why_unseen(ARC)
    (arc / "driver").unlink()
    assert "no kernel driver" in sysfs.why_unseen(ARC)
