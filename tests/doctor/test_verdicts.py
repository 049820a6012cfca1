"""What `doctor` concludes on each host that the test driver plays, from an environment with no torch or crosscard."""

import json
import platform

import pytest

from crosscard.doctor import remedies
from crosscard.doctor.examine import examine
from tests.level_zero import hosts
from tests.level_zero.hosts import PAIR, Gpu, Host, bare_python, crosscard

TWO_CARDS = '--device xpu --server "vllm serve MODEL" --server-cards 1 --trainer "python train.py" --trainer-cards 0'


@pytest.fixture(autouse=True)
def fixed_kernel(monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "7.1.0")


def verdict(host, **variables):
    return examine(host.env(**variables), bare_python(), lambda _: None)


def ids(examination):
    return [found.id for found in examination.findings]


def statuses(examination, name):
    return [(p.cards, p.visible, p.status) for p in examination.probes if p.name == name and not p.setting]


def test_healthy_pair():
    done = crosscard("doctor", "--json", "--python", bare_python(), env=hosts.HEALTHY_PAIR.env())
    result = json.loads(done.stdout)
    assert (done.returncode, result["findings"]) == (0, [])
    assert [probe["name"] for probe in result["probes"]] == ["allocate"] * 4 + ["host-ram"] + ["peer-copy"] * 2
    assert {probe["status"] for probe in result["probes"]} == {"pass"}
    assert TWO_CARDS in result["command"]
    assert "probing peer-copy" in done.stderr


def test_false_oom(monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "6.17.0-8-generic")
    result = verdict(hosts.FALSE_OOM)
    assert ids(result) == ["suspect-driver", "false-oom"]
    assert [status for _, _, status in statuses(result, "allocate")] == ["pass", "pass", "error", "error"]
    found = result.findings[1]
    assert "on the peer card returned ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY (12000 MiB free)" in found.evidence[0]
    assert any("fails in Level Zero" in line for line in found.evidence)
    assert [line for line in found.evidence if line.startswith("Worked")] == [f"Worked: {remedies.NO_PEER_ACCESS}"]
    for setting in (*remedies.RESIDENCY, *remedies.OFTEN_SUGGESTED):
        assert any(line.startswith(f"Did not work: {setting}") for line in found.evidence)
    assert "Linux 7.1" in found.remedy
    assert f"{TWO_CARDS} --layout mask --transport shm" in result.command


def test_a_refused_peer_import(monkeypatch):
    monkeypatch.setattr(remedies, "OFTEN_SUGGESTED", ())
    [found] = verdict(Host(PAIR, "peer-import")).findings
    assert found.id == "peer-import-refused"
    assert f"Worked: {remedies.NO_PEER_ACCESS}" in found.evidence


def test_full_card():
    done = crosscard("doctor", "--python", bare_python(), env=hosts.FULL_CARD.env())
    assert done.returncode == 1
    assert "true-oom: " in done.stdout
    assert "false-oom" not in done.stdout
    assert "on xpu:1, alone: zeMemAllocDevice returned ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY (1 MiB free)" in done.stdout
    assert done.stdout.endswith('crosscard run --device xpu --server "vllm serve MODEL" --server-cards 0\n')


def test_igpu_and_two_cards():
    result = verdict(hosts.IGPU_AND_PAIR, ZE_ENABLE_PCI_ID_DEVICE_ORDER="1")
    assert ids(result) == []
    assert [cards for cards, visible, _ in statuses(result, "allocate") if visible == "together"] == [
        ("xpu:0",),
        ("xpu:1",),
    ]
    assert [card.index for card in result.cards if card.integrated] == [2]
    assert TWO_CARDS in result.command


def test_a_mask_that_leaves_only_the_igpu():
    result = verdict(hosts.IGPU_AND_PAIR, ZE_ENABLE_PCI_ID_DEVICE_ORDER="1", ZE_AFFINITY_MASK="0")
    assert ids(result) == ["igpu-selected"]


def test_two_tiles():
    result = verdict(hosts.TWO_TILES)
    assert ids(result) == []
    assert [status for _, _, status in statuses(result, "peer-copy")] == ["pass", "pass"]
    assert TWO_CARDS in result.command


@pytest.mark.parametrize(
    ("host", "id", "evidence"),
    [
        (hosts.HANGING, "driver-hang", "no answer from zeInit in 1 s"),
        (hosts.CRASHING, "driver-crash", "died in zeInit with signal 11"),
        (Host(PAIR, "crash:zeMemAllocDevice"), "driver-crash", "died in zeMemAllocDevice"),
        (
            Host(PAIR, "abort"),
            "driver-crash",
            "Abort was called at 20 line in file: ./shared/source/helpers/example.cpp",
        ),
    ],
)
def test_broken_driver(host, id, evidence):
    result = verdict(host)
    assert ids(result) == [id]
    assert evidence in result.findings[0].evidence[0]
    assert "--device cpu" in result.command


def test_a_driver_that_hangs_only_on_a_pair_still_runs_under_masks():
    result = verdict(Host(PAIR, "pair-hang:zeInit"))
    assert ids(result) == ["driver-hang"]
    assert f"{TWO_CARDS} --layout mask" in result.command


def test_host_ram_that_grows_with_card_memory():
    result = verdict(Host((Gpu(0x83, free_mib=512), Gpu(0x87)), "mirror"))
    assert ids(result) == ["host-ram-mirror"]
    assert result.findings[0].evidence[-1] == f"Worked: {remedies.NO_DEFERRED_BACKING}"


def test_peer_access_that_is_claimed_but_corrupts():
    result = verdict(Host(PAIR, "corrupt"))
    assert ids(result) == ["p2p-corruption"]
    assert "1 of 8388608 bytes arrived wrong" in result.findings[0].evidence[0]


def test_a_card_whose_own_copies_are_wrong_is_not_recommended():
    result = verdict(Host(PAIR, "corrupt corrupt-own"))
    assert ids(result) == ["card-copy-wrong"]
    assert "on xpu:1, alone: 1 of 8388608 bytes arrived wrong" in result.findings[0].evidence[0]
    assert result.command.endswith('"vllm serve MODEL" --server-cards 0')


def test_a_suspect_driver_that_passes_is_only_noted(monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "6.17.0")
    result = verdict(Host(PAIR, "terse", build=37020))
    assert ids(result) == []
    assert any("build 37020 on Linux 6.17.0" in note for note in result.notes)


def test_a_mask_that_hides_every_card():
    assert ids(verdict(hosts.HEALTHY_PAIR, ZE_AFFINITY_MASK="2")) == ["misleading-mask", "no-device"]


@pytest.mark.parametrize("python", ["/no/such/python", "/bin/true"])
def test_an_interpreter_that_is_none(python):
    done = crosscard("doctor", "--python", python, env=hosts.HEALTHY_PAIR.env())
    assert done.returncode == 2
    assert f"{python!r}" in done.stderr
    assert "Name a Python interpreter" in done.stderr
