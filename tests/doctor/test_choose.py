"""The decisions of `run --layout auto`, over scripted probe results. test_torch.py takes some through real probes."""

import pytest

from crosscard import UsageError
from crosscard.cards import Card, Inventory
from crosscard.cards.child import Outcome
from crosscard.doctor import choose as module
from crosscard.doctor import prober, remedies
from crosscard.doctor.choose import Refusal, choose
from crosscard.doctor.probes import STAYED_DENSE
from crosscard.placement.host import Host
from crosscard.placement.names import Layout, Transport
from crosscard.placement.plan import plan
from crosscard.placement.request import read_request
from crosscard.placement.vllm_install import VllmInstall

OOM = Outcome("error", error="OutOfMemoryError", detail="XPU out of memory. Tried to allocate 2.00 MiB.")
HANG = Outcome("hang", detail="no answer from the xccl broadcast in 40 s")
WRONG = Outcome("ok", {"status": "fail", "detail": "wrong"})
VLLM = VllmInstall("0.31.0", True, True)
TP2 = {"servers": ["vllm serve M -tp 2"], "server_cards": ["1,2"]}


def false_oom(cure="none"):
    return lambda probe, job: probe == "allocate" and len(job.arguments["shown"]) > 1 and cure not in job.env and OOM


def masked_hang(probe, job):
    return probe == "broadcast" and len(job.arguments["shown"]) == 1 and HANG


def mirror(probe, job):
    return probe == "watch_host_ram" and "EnableDeferBacking" not in job.env and WRONG


def zero_free(when=lambda env: True):
    return lambda probe, job: probe == "read_as_vllm" and when(job.env) and WRONG


@pytest.fixture
def decide(monkeypatch):
    def decide(*faults, torch=True, consent=False, env=None, memory=1 << 50, vllm=None, own="python", **options):
        def run_children(jobs, timeout, partners=False):
            results = []
            for job in jobs:
                probe = job.function.split(":")[1]
                decide.probed.append(probe)
                passed = Outcome("ok", {} if probe == "free_memory" else {"status": "pass"})
                results.append(next(filter(None, (fault(probe, job) for fault in faults)), passed))
            return results

        decide.probed = []
        monkeypatch.setattr(prober, "run_children", run_children)
        monkeypatch.setattr(module, "_python_with_torch", lambda role, inventory: "python" if torch else None)
        monkeypatch.setattr(module, "_own_pythons", lambda role, inventory: [own])
        cards = tuple(Card(n, "B580", f"u{n}", index=n, mask_entry=str(n), memory_bytes=memory) for n in range(3))
        host = Host(env or {}, Inventory("xpu", cards, env=env or {}), "/tmp/unused", {"server": vllm})
        request = read_request(**{"trainer": "python train.py", "servers": ["vllm serve M"], **options})
        choice = choose(request, host, consent)
        decide.reason = choice.reason
        return plan(request, host, choice)

    return decide


def test_single_card_roles_depend_on_their_own_cards_and_the_sync_alone(decide):
    planned = decide(false_oom(), masked_hang, mirror)
    assert (planned.layout, planned.transport) == (Layout.MASK, Transport.SHM)
    assert decide.probed == ["allocate", "allocate", "sync", "sync"]


def test_a_healthy_multi_card_server_keeps_one_mask(decide):
    assert decide(**TP2).layout == Layout.MASK


@pytest.mark.parametrize("fault", [false_oom(cure="UR_L0_USM_RESIDENT"), mirror])
def test_a_multi_card_server_gets_worker_masks_before_any_remedy(decide, fault):
    planned = decide(fault, **TP2)
    assert planned.layout == Layout.WORKER_MASK
    assert "UR_L0_USM_RESIDENT" not in planned.roles["server"].env
    assert "under mask, server " in decide.reason


def test_where_worker_masks_hang_the_role_that_needs_a_remedy_gets_it(decide):
    planned = decide(false_oom(cure="UR_L0_USM_RESIDENT"), masked_hang, **TP2)
    assert (planned.layout, planned.roles["server"].env["UR_L0_USM_RESIDENT"]) == (Layout.MASK, "0x1")
    assert "UR_L0_USM_RESIDENT" not in planned.roles["trainer"].env


def test_a_multi_card_trainer_gets_both_remedies_with_consent(decide):
    planned = decide(false_oom(cure="NEOReadDebugKeys"), mirror, trainer_cards="0,1", consent=True)
    wanted = remedies.variables(f"{remedies.NO_PEER_ACCESS} {remedies.NO_DEFERRED_BACKING}")
    assert planned.roles["trainer"].env.items() >= wanted.items()


def test_a_mirror_is_borne_only_where_the_host_has_room(decide):
    assert "NEOReadDebugKeys" not in decide(mirror, trainer_cards="0,1", memory=1 << 20).roles["trainer"].env
    with pytest.raises(Refusal, match="--allow-debug-keys") as refusal:
        decide(mirror, trainer_cards="0,1")
    assert [found.id for found in refusal.value.findings] == ["host-ram-mirror"]


def test_both_faults_and_no_cure(decide):
    with pytest.raises(Refusal, match=r"no remedy helps.*under worker-mask, the xccl broadcast .* hung") as refusal:
        decide(false_oom(), masked_hang, consent=True, **TP2)
    assert [found.id for found in refusal.value.findings] == ["false-oom", "mask-hides-peer"]


def test_xccl_stays_unmasked_where_it_can(decide):
    planned = decide(masked_hang, transport=Transport.XCCL)
    assert planned.layout == Layout.INDEX
    assert "CROSSCARD_ALLOW_HIDDEN_PEERS" not in planned.roles["trainer"].env


def test_xccl_crosses_masks_only_after_a_probe_passed(decide):
    planned = decide(false_oom(), transport=Transport.XCCL)
    assert (planned.layout, planned.roles["trainer"].env["CROSSCARD_ALLOW_HIDDEN_PEERS"]) == (Layout.MASK, "1")
    with pytest.raises(Refusal, match="hung"):
        decide(masked_hang, transport=Transport.XCCL, layout=Layout.MASK)


@pytest.mark.parametrize("options", [TP2, {"transport": Transport.XCCL}])
def test_a_probe_that_cannot_run_has_not_passed(decide, options):
    with pytest.raises(Refusal, match="would cross masks"):
        decide(false_oom(), torch=False, **options)
    assert decide(false_oom(), torch=False, env={"CROSSCARD_ALLOW_HIDDEN_PEERS": "1"}, **options).layout != Layout.INDEX


def test_tls_takes_over_from_shared_memory_unless_that_was_asked_for(decide):
    def broken_sync(probe, job):
        return probe == "sync" and job.arguments["transport"] == "shm" and WRONG

    assert decide(broken_sync).transport == Transport.TLS
    with pytest.raises(Refusal) as refusal:
        decide(broken_sync, transport=Transport.SHM)
    assert [found.id for found in refusal.value.findings] == ["sync-failed"]


def test_an_impossible_request_is_refused_before_any_probe(decide):
    with pytest.raises(UsageError, match="asks for xpu:5"):
        decide(server_cards=["5"])
    assert decide.probed == []


def test_a_server_that_reads_zero_free_under_a_mask_is_left_unmasked(decide):
    masked = zero_free(lambda env: "ZE_AFFINITY_MASK" in env)
    assert decide(vllm=VLLM).layout == Layout.MASK
    assert decide(masked, vllm=VLLM).layout == Layout.INDEX
    assert "under mask, the vLLM of server reads no free memory" in decide.reason
    # Index is no way out where it was ruled out, cannot place the trainer, or meets the false OOM.
    for faults, options in ((), {"layout": Layout.MASK}), ((), {"trainer_cards": "2"}), ((false_oom(),), {}):
        with pytest.raises(Refusal) as refusal:
            decide(masked, *faults, vllm=VLLM, **options)
        assert "false-zero-free" in [found.id for found in refusal.value.findings]


def test_a_zero_under_every_layout_is_refused(decide):
    with pytest.raises(Refusal, match=r"under mask, .* under worker-mask, .* under index, ") as refusal:
        decide(zero_free(), vllm=VLLM, **TP2)
    [found] = refusal.value.findings
    assert "no layout helps" in found.remedy


def test_only_a_zero_from_the_servers_own_vllm_counts(decide):
    assert decide(zero_free(), vllm=VLLM, own="another").layout == Layout.MASK
    changed = Outcome("error", error="TypeError", detail="a newer vLLM")
    assert decide(lambda probe, job: probe == "read_as_vllm" and changed, vllm=VLLM).layout == Layout.MASK


def test_a_sync_that_stays_dense_is_said_and_keeps_shared_memory(decide):
    dense = Outcome("ok", {"status": "pass", "detail": f"shm; {STAYED_DENSE} Triton has no compiler"})
    assert decide(lambda probe, job: probe == "sync" and dense).transport == Transport.SHM
    assert "every sync will be dense" in decide.reason
