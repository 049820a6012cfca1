"""The inventory, over the real loader and the test driver."""

import json

import pytest

from crosscard import UsageError
from crosscard.cards import apply_changes, preferred, survey, take_inventory
from crosscard.cards.child import Job, run_children
from tests.level_zero import hosts
from tests.level_zero.hosts import PAIR, TRIO, Gpu, Host, crosscard

COMPOSITE = {"ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE"}


def buses(cards):
    return [int(card.uuid.split("-")[3][:2], 16) for card in cards]


def shown_after(inventory, indices):
    return take_inventory("xpu", apply_changes(inventory.env, inventory.show(indices))).visible


def test_devices_json():
    done = crosscard("devices", "--json", env=hosts.HEALTHY_PAIR.env(ZE_AFFINITY_MASK="1-3"))
    listed = json.loads(done.stdout)
    assert done.returncode == 0
    assert [(card["card"], card["index"]) for card in listed["cards"]] == [(0, None), (1, 0)]
    expected = {
        "name": "Intel(R) Arc(TM) B580 Graphics",
        "uuid": "86800be2-0000-0000-8700-000000000000",
        "pci": "0000:87:00.0",
        "memory_bytes": 12 << 30,
        "pcie_generation": 4,
        "pcie_lanes": 8,
        "driver_build": "39000",
        "integrated": False,
    }
    assert listed["cards"][1].items() >= expected.items()
    assert [problem["id"] for problem in listed["problems"]] == ["misleading-mask"]


def test_devices_shows_what_is_unknown_and_keeps_the_drivers_text_inert():
    done = crosscard("devices", env=Host((Gpu(3, "Arc \x1b[2J[bold]\rB580"),), "terse").env())
    assert "xpu:0   card 0: Arc \\x1b[2J[bold]\\rB580, memory unknown" in done.stdout
    assert "PCI unknown, link unknown" in done.stdout


@pytest.mark.parametrize(
    ("host", "variables", "visible", "problems"),
    [
        (Host(TRIO), {"ZE_AFFINITY_MASK": "2,1"}, [0x87, 0x8B], ["misleading-mask"]),
        (Host(TRIO), {"ZE_AFFINITY_MASK": "0,2", "ONEAPI_DEVICE_SELECTOR": "level_zero:1"}, [0x8B], []),
        (Host(PAIR), {"ZE_AFFINITY_MASK": "all"}, [], ["misleading-mask"]),
        (Host(PAIR), {"ONEAPI_DEVICE_SELECTOR": "level_zero:gpu:1"}, [], ["bad-selector"]),
        (hosts.IGPU_AND_PAIR, {"ZE_ENABLE_PCI_ID_DEVICE_ORDER": "1", "ZE_AFFINITY_MASK": "0,2"}, [0x87, 0], []),
        (Host(PAIR, "reversed"), {"ZE_AFFINITY_MASK": "0"}, [0x87], []),
        (Host(PAIR, "pair-crash:zeInit"), {}, [0x83, 0x87], ["driver-crash"]),
        (Host(TRIO, "pair-crash:zeInit"), {"ZE_AFFINITY_MASK": "2"}, [0x8B], ["driver-crash"]),
    ],
)
def test_the_last_visible_card_can_be_shown_alone(host, variables, visible, problems):
    inventory = take_inventory("xpu", host.env(**variables))
    assert buses(inventory.visible) == visible
    assert [problem.id for problem in inventory.problems] == problems
    if visible:
        assert buses(shown_after(inventory, [len(visible) - 1])) == visible[-1:]


def test_the_driver_wins_over_the_model():
    # The test driver takes this for card 0, and the model for a value that the parser throws on.
    inventory = take_inventory("xpu", hosts.HEALTHY_PAIR.env(ZE_AFFINITY_MASK=",0"))
    assert buses(inventory.visible) == [0x83]
    assert "The driver's answer is used" in inventory.problems[-1].text


def test_mask_numbers_follow_the_bus_and_indices_follow_the_families():
    inventory = take_inventory("xpu", Host((hosts.IGPU, Gpu(3, "A770", family=1), Gpu(7))).env())
    assert [(card.mask_entry, card.index) for card in inventory.cards] == [("0", 1), ("1", 0), ("2", 2)]
    assert buses(inventory.together) == [7]
    with pytest.raises(UsageError, match="one product family"):
        inventory.show([0, 1])
    with pytest.raises(UsageError, match=r"\[3\].*3 xpu card"):
        inventory.show([3])


def test_tiles_are_cards_in_a_flat_hierarchy_and_one_card_in_a_composite_one():
    flat = take_inventory("xpu", hosts.TWO_TILES.env())
    assert [(card.tile, card.mask_entry, card.memory_bytes >> 30) for card in flat.visible] == [
        (0, "0", 64),
        (1, "1", 64),
    ]
    composite = take_inventory("xpu", hosts.TWO_TILES.env(**COMPOSITE))
    assert [(card.tile, card.memory_bytes >> 30) for card in composite.visible] == [(None, 128)]


def test_tiles_that_a_selector_parts_can_be_shown_apart_and_together():
    inventory = take_inventory("xpu", hosts.TWO_TILES.env(**COMPOSITE, ONEAPI_DEVICE_SELECTOR="level_zero:*.*"))
    assert [card.tile for card in shown_after(inventory, [1])] == [1]
    assert [card.tile for card in shown_after(inventory, [0, 1])] == [0, 1]


def test_a_broken_driver_is_not_taken_for_a_host_without_cards():
    inventory = preferred(survey(hosts.CRASHING.env()))
    assert (inventory.device, inventory.cards) == ("xpu", ())
    assert "died in zeInit with signal 11" in inventory.problems[0].text
    done = crosscard("devices", env=hosts.CRASHING.env())
    assert (done.returncode, done.stdout) == (1, "No card could be listed.\n")


@pytest.mark.parametrize(
    ("faults", "free"),
    [("no-usable", {"0000:83:00.0": 5 << 20}), ("no-sysman", {"0000:83:00.0": 5 << 20}), ("no-sysman no-usable", {})],
)
def test_free_memory_comes_from_either_source_and_is_never_a_false_zero(faults, free):
    job = Job("cards.level_zero:free_memory", Host((Gpu(0x83, free_mib=5),), faults).env())
    assert run_children([job], 20)[0].value == free
