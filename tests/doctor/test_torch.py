"""The probes that go through the real torch: on the CPU, over the test driver, and on real cards."""

import json
import os
import sys

import pytest

from crosscard.cards import preferred, survey
from crosscard.doctor import remedies
from crosscard.doctor.choose import choose
from crosscard.doctor.examine import examine
from crosscard.doctor.prober import Prober, Site
from crosscard.placement.host import inspect_host
from crosscard.placement.names import Device, Layout
from crosscard.placement.request import read_request
from tests.level_zero.hosts import PAIR, TRIO, XPU_TORCH, Host, crosscard


def test_a_sync_on_the_cpu():
    probe = Prober(None, os.environ, print).group("sync", "shm", [Site(0, None)] * 2)
    assert probe.status == "pass", probe
    assert probe.detail.startswith("shm")
    assert not probe.stayed_dense


@pytest.mark.slow
def test_a_triton_that_cannot_run_is_a_finding():
    result = examine(Host(PAIR[:1], "triton").env(PYTHONPATH=XPU_TORCH), sys.executable, print)
    [found] = result.findings
    assert found.id == "triton-toolchain"
    assert "every sync will be dense, as the sender's Triton kernels do not work" in found.evidence[0]


@pytest.mark.vllm
def test_vllms_own_reading_is_zero_under_a_mask_alone(monkeypatch):
    # The other probes would each import torch, and other tests run them.
    monkeypatch.setattr("crosscard.doctor.examine.TORCH", "level-zero")
    monkeypatch.setattr(Prober, "group", lambda *_: None)
    env = Host(PAIR, "vllm masked-no-usable").env(PYTHONPATH=XPU_TORCH)
    env.pop("VLLM_TARGET_DEVICE", None)
    result = examine(env, sys.executable, print)
    assert [(probe.visible, probe.detail) for probe in result.probes if probe.name == "free-memory"] == [
        ("alone", "vLLM reads 0 of 12288 MiB free, and torch 12000 MiB"),
        ("together", "vLLM reads 12000 of 12288 MiB free"),
    ]
    [found] = result.findings
    assert (found.id, "--layout index" in found.remedy) == ("false-zero-free", True)
    assert result.command.endswith("--layout index --transport shm")


@pytest.mark.slow
@pytest.mark.wide
def test_a_fault_above_level_zero_and_a_hang_across_masks(monkeypatch):
    # Each remedy costs an import of torch, and test_verdicts.py sees that all are tried.
    monkeypatch.setattr(remedies, "OFTEN_SUGGESTED", ())
    monkeypatch.setitem(remedies.PROMISING, "allocate", remedies.RESIDENCY[:2])
    env = Host(PAIR, "runtime-oom masked-xccl-hang").env(PYTHONPATH=XPU_TORCH, CROSSCARD_PROBE_TIMEOUT="5")
    result = examine(env, sys.executable, print)
    oom, hang = result.findings
    assert (oom.id, hang.id) == ("false-oom", "mask-hides-peer")
    assert oom.evidence[-3:] == (
        "Level Zero passes, so it fails above that: in the SYCL runtime or torch.",
        f"Worked: {remedies.RESIDENCY[0]}",
        f"Did not work: {remedies.RESIDENCY[1]}",
    )
    assert [probe.status for probe in result.probes if probe.name == "sync"] == ["pass"]
    assert result.command.endswith("--layout mask --transport shm")


@pytest.mark.slow
@pytest.mark.wide
def test_with_peers_visible_only_the_broadcast_is_wrong():
    result = examine(Host(PAIR, "xccl-corrupt").env(PYTHONPATH=XPU_TORCH), sys.executable, print)
    assert [found.id for found in result.findings if found.id != "ccl-ipc-exchange"] == ["collective-failed"]
    assert {(probe.name, probe.detail) for probe in result.probes if probe.failed} == {
        ("broadcast", "1 of 8388608 values arrived wrong")
    }
    assert {probe.name for probe in result.probes if probe.layer == "torch"} == {"allocate", "host-ram", "peer-copy"}


@pytest.mark.slow
def test_a_tensor_parallel_server_on_a_false_oom_host_gets_worker_masks():
    request = read_request(servers=["vllm serve M -tp 2"], server_cards=["1,2"])
    env = Host(TRIO, "peer-residency").env(PYTHONPATH=XPU_TORCH, PATH=os.defpath)
    lines = []
    choice = choose(request, inspect_host(request, Device.AUTO, env, dry_run=False), progress=lines.append)
    assert (choice.layout, choice.env) == (Layout.WORKER_MASK, {})
    assert lines[-1] == "probing broadcast through xccl on xpu:1 and xpu:2, masked"


@pytest.mark.gpu
def test_doctor_on_real_cards():
    inventory = preferred(survey())
    if inventory is None:
        pytest.skip("needs a card")
    done = crosscard("doctor", "--json", env=os.environ)
    probes = json.loads(done.stdout)["probes"]
    passed = {(p["name"], p["cards"][0]) for p in probes if p["status"] == "pass" and p["layer"] in ("torch", "shm")}
    assert passed >= {("allocate", f"{inventory.device}:0"), ("sync", f"{inventory.device}:0")}, done.stdout


@pytest.mark.intel
def test_each_intel_card_works_alone_through_both_layers():
    result = examine(os.environ, sys.executable, print)
    alone = [probe for probe in result.probes if (probe.name, probe.visible) == ("allocate", "alone")]
    assert {(probe.layer, probe.status) for probe in alone} == {("level-zero", "pass"), ("torch", "pass")}, alone
