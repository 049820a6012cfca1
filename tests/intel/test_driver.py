"""The inventory, the doctor, `run` and pinning, against Intel's real Level Zero loader and driver."""

import json
import shlex
from pathlib import Path

import pytest

from crosscard.cards.child import Job, run_children
from crosscard.doctor import remedies
from tests.intel import masks, stack
from tests.intel.hosts import HOST_COPIES, NO_EXECUTION, PEER_ACCESS, crosscard, doctor, host, python
from tests.level_zero.test_layouts import claims, compile_claims

pytestmark = pytest.mark.intel_stack

GIB = 1 << 30
SYSTEM_LOADER = Path("/usr/lib/x86_64-linux-gnu/libze_loader.so.1")


def ids(result):
    return [found["id"] for found in result["findings"]]


def test_the_bindings_match_current_headers():
    compiled = compile_claims(claims(), "-I", stack.sid() / "usr/include")
    assert compiled.returncode == 0, compiled.stderr


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        # In the order of their numbers: PCI bus, index, GiB.
        ("b60 b60", [("73", 0, 24), ("83", 1, 24)]),
        ("igpu b60 b60", [("63", 0, 24), ("73", 1, 24), ("00", 2, None)]),
        ("b580 a770", [("73", 1, 16), ("83", 0, 12)]),
        ("pvc", [("83", 0, 64), ("83", 1, 64)]),
    ],
)
def test_devices(kinds, expected):
    listed = json.loads(crosscard("devices", "--json", env=host(kinds)).stdout)
    assert listed["problems"] == []
    assert [(card["pci"][5:7], card["index"]) for card in listed["cards"]] == [each[:2] for each in expected]
    for card, (_, _, gib) in zip(listed["cards"], expected, strict=True):
        assert card["integrated"] == (gib is None)
        assert int(card["driver_build"]) >= 39122
        if gib:  # The driver keeps a little for itself.
            assert 0.9 * gib * GIB < card["memory_bytes"] <= gib * GIB
            assert (card["pcie_generation"], card["pcie_lanes"]) == (4, 8)


def test_an_abort_is_shown_in_the_drivers_words():
    done = crosscard("devices", env=host("unknown"))
    assert (done.returncode, done.stdout) == (1, "No card could be listed.\n")
    assert 'after printing "Abort was called at ' in done.stderr
    assert "The kernel has Intel GPUs at 0000:83:00.0" in done.stderr


SETTINGS = [("igpu b60 b60", {}), ("pvc pvc", {"ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE"})]
if stack.WIDE:
    SETTINGS = [
        (kinds, variables)
        for kinds in ("b60 b60", "igpu b60 b60", "b580 a770", "b580 b70", "pvc pvc")
        for variables in (
            {},
            {"ZE_ENABLE_PCI_ID_DEVICE_ORDER": "1"},
            *({"ZE_FLAT_DEVICE_HIERARCHY": name} for name in ("FLAT", "COMPOSITE", "COMBINED")),
        )
    ]


@pytest.mark.parametrize(("kinds", "variables"), SETTINGS, ids=str)
def test_masks_are_read_and_written_as_the_driver_reads_them(kinds, variables):
    done = python("-m", masks.__name__, *masks.MASKS, env=host(kinds, **variables))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("loader", [None, SYSTEM_LOADER], ids=["current loader", "this system's loader"])
def test_free_memory(loader):
    job = Job("cards.level_zero:free_memory", host("b60 b580"), python=stack.driver_python(False, loader))
    [outcome] = run_children([job], 60)
    assert outcome.status == "ok", outcome
    assert 22 * GIB < outcome.value["0000:83:00.0"] < 24 * GIB
    assert 11 * GIB < outcome.value["0000:73:00.0"] < 12 * GIB


def test_the_false_oom():
    result = doctor(host("b60 b60", **PEER_ACCESS, XE_REFUSE="bind"))
    [found] = result["findings"]
    assert found["id"] == "false-oom"
    assert "on the peer card returned ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY (24320 MiB free)" in found["evidence"][0]
    assert [line for line in found["evidence"] if line.startswith("Worked")] == [f"Worked: {remedies.NO_PEER_ACCESS}"]
    assert result["command"].endswith("--layout mask --transport shm")


def test_a_current_driver_avoids_the_false_oom_on_the_same_kernel():
    result = doctor(host("b60 b60", XE_REFUSE="bind"))
    assert ids(result) == []
    assert [probe["status"] for probe in result["probes"]] == ["pass"] * 5 + ["skip"] * 2  # It claims no peer access.
    assert result["command"].endswith("--layout mask --transport shm")


def test_a_refused_peer_import():
    [found] = doctor(host("b60 b60", **PEER_ACCESS, XE_REFUSE="import"))["findings"]
    assert found["id"] == "peer-import-refused"
    assert f"Worked: {remedies.NO_PEER_ACCESS}" in found["evidence"]


def test_copies_that_fail_between_cards_alone():
    result = doctor(host("b60 b60"))
    assert ids(result) == ["p2p-corruption"]
    assert "--device xpu" in result["command"]


@pytest.mark.parametrize(("keys", "id"), [(NO_EXECUTION, "card-copy-wrong"), ({}, "driver-hang")])
def test_cards_whose_own_copies_fail_are_not_recommended(keys, id):
    result = doctor(host("b60 b60", keys, CROSSCARD_PROBE_TIMEOUT="5"))
    assert ids(result) == [id]
    assert "--device cpu" in result["command"]


def test_the_remedy_for_a_selected_igpu_leads_to_a_discrete_card():
    found = doctor(host("igpu b60 b60", NO_EXECUTION, ZE_AFFINITY_MASK="2"))["findings"][0]
    assert found["id"] == "igpu-selected"
    assert found["remedy"].startswith("Unset `ZE_AFFINITY_MASK`")
    env = host("igpu b60 b60")
    cards = json.loads(crosscard("devices", "--json", env=env).stdout)["cards"]
    card = next(card for card in cards if not card["integrated"])
    done = crosscard("run", "--dry-run", "--json", "--server", "true", "--server-cards", card["index"], env=env)
    planned = json.loads(done.stdout)["roles"]["server"]["env"]
    shown = json.loads(crosscard("devices", "--json", env=env | planned).stdout)["cards"]
    assert [each["uuid"] for each in shown if each["index"] is not None] == [card["uuid"]]


@pytest.mark.parametrize(
    ("kinds", "variables", "buses"),
    [
        ("igpu b60 b60", {"ZE_ENABLE_PCI_ID_DEVICE_ORDER": "1"}, ["63", "73"]),
        ("b60 b60", {**PEER_ACCESS, "XE_REFUSE": "bind"}, ["73", "83"]),
    ],
    ids=["igpu", "false-oom"],
)
def test_run_gives_each_role_its_own_card(kinds, variables, buses, tmp_path):
    role = [stack.driver_python(), str(stack.ROOT / "tests/doctor/role.py")]
    commands = [f"--{name}={shlex.join([*role, name, str(tmp_path)])}" for name in ("server", "trainer")]
    done = crosscard("run", *commands, env=host(kinds, **variables))
    assert done.returncode == 0, done.stderr
    assert "layout mask, transport shm: passed the probes through Level Zero" in done.stderr
    assert [(tmp_path / name).read_text() for name in ("trainer", "server")] == [f"{bus}/0" for bus in buses]


def test_the_ring_is_imported_and_stays_unknown_to_torch():
    done = python("-m", "tests.intel.imported", env=host("b60 a770", NO_EXECUTION | HOST_COPIES))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "imported": [[False] * 2, [True] * 2, [False] * 2],
        "counts as pinned": False,
        "card addresses above 2^63": True,
    }


def test_the_sub_group_sizes_that_choose_the_launch_settings():
    done = python("-m", "tests.intel.limits", env=host("b60 a770 pvc"))
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    for target, device_id in ("bmg", "0xe211"), ("dg2", "0x56a0"), ("pvc", "0xbd5"):
        assert found[device_id] == {"sub_group_sizes": stack.SUB_GROUP_SIZES[target], "max_work_group_size": 1024}
