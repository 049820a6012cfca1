"""Turns probe results into findings. Nothing here touches the host."""

from collections.abc import Iterable, Sequence

from crosscard.doctor import remedies
from crosscard.doctor.prober import OUT_OF_MEMORY
from crosscard.doctor.probes import PEER
from crosscard.doctor.probes.pytorch import IMPORTING, IMPORTING_VLLM
from crosscard.doctor.results import LEVEL_ZERO, TORCH, Probe
from crosscard.explain import explain_lines
from crosscard.explain.catalogue import CATALOGUE
from crosscard.explain.findings import Finding, finding

_ROOM_TO_START = 1 << 30
"""A runtime's context takes some hundreds of MiB before the first allocation does."""
_LASTING_FIX = "The lasting fix is Linux 7.1 or later, or compute runtime 26.22.38646.4 or later."
_FULL_CARD = "Something else holds the card's memory. Find it with `xpu-smi ps` or `nvidia-smi`, and stop it."
_OTHERWISE = {"peer-copy": "p2p-unavailable", "broadcast": "collective-failed", "sync": "sync-failed"}
_WRONG_RESULT = {
    **_OTHERWISE,
    "host-ram": "host-ram-mirror",
    "peer-copy": "p2p-corruption",
    "free-memory": "false-zero-free",
}
_NEWER_DRIVER = "compute runtime 26.18 or later, or a vLLM that falls back on torch's figure"


def diagnose(probes: Sequence[Probe]) -> list[Finding]:
    failures: dict[str, list[Probe]] = {}
    for probe in probes:
        if (probe.failed and not _is_trial(probe)) or probe.stayed_dense:
            failures.setdefault(_cause(probe, probes), []).append(probe)
    findings = []
    for id, failed in failures.items():
        evidence = [_with_free_memory(probe) for probe in failed]
        remedy = _FULL_CARD if id == "true-oom" else None
        if id == "false-oom":
            evidence += _where_it_fails(failed, probes)
        trials = [
            p for p in probes if _is_trial(p) and any(p.name == f.name and f.visible == "together" for f in failed)
        ]
        if trials:
            evidence += _trial_lines(trials)
        if id == "false-oom":
            remedy = _false_oom_remedy(failed, trials)
        elif id == "false-zero-free":
            remedy = _false_zero_remedy(probes)
        findings.append(finding(id, *evidence, remedy=remedy))
    return findings


def merge(findings: Iterable[Finding]) -> list[Finding]:
    """One finding an id, root cause first."""
    groups: dict[str, list[Finding]] = {id: [] for id in CATALOGUE}
    for found in findings:
        groups[found.id].append(found)
    return [
        finding(id, *dict.fromkeys(line for found in group for line in found.evidence), remedy=group[0].remedy)
        for id, group in groups.items()
        if group
    ]


def _is_trial(probe: Probe) -> bool:
    return bool(probe.setting) and probe.name in remedies.PROMISING


def _cause(probe: Probe, probes: Sequence[Probe]) -> str:
    if probe.stayed_dense:  # Kernels that run and give wrong results are our fault, not the toolchain's.
        return "triton-toolchain" if "Triton" in probe.detail and "disagree" not in probe.detail else "sync-failed"
    if probe.status == "hang" and (IMPORTING in probe.detail or IMPORTING_VLLM in probe.detail):
        return "probe-failed"
    if probe.status == "fail":
        if (probe.name, probe.visible) == ("allocate", "alone"):
            return "card-copy-wrong"
        return _WRONG_RESULT.get(probe.name, "probe-failed")
    if (probe.name, probe.visible, probe.status) == ("allocate", "together", "error") and _import_refused(
        probe, probes
    ):
        return "peer-import-refused"
    if probe.name in ("allocate", "peer-copy") and OUT_OF_MEMORY.search(probe.detail):
        works_alone = any(not p.failed for p in _alone(probe, probes) if p.layer == probe.layer)
        has_room = (probe.free_bytes or 0) >= _ROOM_TO_START
        on_intel = probe.cards[0].startswith("xpu")
        return "false-oom" if probe.name == "allocate" and on_intel and (works_alone or has_room) else "true-oom"
    # The mask warning is in the output of every masked broadcast, and a probe knows more of memory than a log does.
    known = explain_lines([probe.output, probe.detail])
    if ids := [found.id for found in known if found.id not in ("mask-hides-peer", "false-oom")]:
        return ids[0]
    if probe.name == "broadcast":
        unmasked_fails = any(p.name == "broadcast" and p.visible == "together" and p.failed for p in probes)
        if probe.layer == "xccl" and probe.visible == "alone" and not unmasked_fails:
            return "mask-hides-peer"
    elif probe.name != "sync" and probe.status in ("hang", "crash"):
        return f"driver-{probe.status}"
    return _OTHERWISE.get(probe.name, "probe-failed")


def _import_refused(probe: Probe, probes: Sequence[Probe]) -> bool:
    """Only Level Zero's error says so, but torch's on the same card has the same cause."""
    refusal = f"{PEER} returned ZE_RESULT_ERROR_INVALID_ARGUMENT"
    return any(other.cards == probe.cards and refusal in other.detail for other in probes)


def _alone(probe: Probe, probes: Sequence[Probe]) -> list[Probe]:
    return [p for p in probes if (p.name, p.cards, p.visible) == ("allocate", probe.cards, "alone")]


def _with_free_memory(probe: Probe) -> str:
    if probe.free_bytes is not None:
        return f"{probe} ({probe.free_bytes >> 20} MiB free)"
    return f"{probe} (the driver does not tell what is free)" if OUT_OF_MEMORY.search(probe.detail) else str(probe)


def _where_it_fails(failed: Sequence[Probe], probes: Sequence[Probe]) -> list[str]:
    lines = []
    if all(probe.visible == "together" for probe in failed):
        lines.append("The same allocation passes when the card is the only one visible.")
    layers = {probe.layer for probe in failed}
    tried = {probe.layer for probe in probes if probe.name == "allocate"}
    if LEVEL_ZERO in layers:
        above = " torch avoids it as it is now set up." if TORCH in tried - layers else ""
        lines.append(f"It fails in Level Zero, below torch: in Intel's compute runtime or the kernel driver.{above}")
    elif LEVEL_ZERO in tried:
        lines.append("Level Zero passes, so it fails above that: in the SYCL runtime or torch.")
    return lines


def _trial_lines(trials: Sequence[Probe]) -> list[str]:
    lines = []
    for setting in dict.fromkeys(trial.setting for trial in trials):
        own = [trial for trial in trials if trial.setting == setting]
        if not any(trial.failed for trial in own):
            lines.append(f"Worked: {setting}")
        elif own[0].layer == LEVEL_ZERO and not remedies.reaches_driver(setting):
            lines.append(f"Did not work: {setting} (it acts above Level Zero, so only a torch for XPU can judge it)")
        else:
            lines.append(f"Did not work: {setting}")
    return sorted(lines, key=lambda line: not line.startswith("Worked"))


def _false_oom_remedy(failed: Sequence[Probe], trials: Sequence[Probe]) -> str:
    if any(probe.visible == "alone" for probe in failed):
        return f"It fails with one card visible too, so no mask helps. Update the driver. {_LASTING_FIX}"
    useless = {trial.setting for trial in trials if trial.failed}
    remedy = "Show each process one card, as `crosscard run` does."
    if worked := next((trial.setting for trial in trials if trial.setting not in useless), None):
        remedy += f" Where a process must see several, set `{worked}`"
        consent = ": Intel's debug keys, which `crosscard run` uses only with `--allow-debug-keys`."
        remedy += consent if remedies.is_debug_key(worked) else "."
    return f"{remedy} {_LASTING_FIX}"


def _false_zero_remedy(probes: Sequence[Probe]) -> str | None:
    unmasked = [probe for probe in probes if (probe.name, probe.visible) == ("free-memory", "together")]
    if unmasked and all(probe.status == "pass" for probe in unmasked):
        return (
            "vLLM reads it right with every card visible, so use `crosscard run --layout index`, with the trainer on "
            f"the first cards. For masks, move to {_NEWER_DRIVER}."
        )
    if any(probe.read_zero for probe in unmasked):
        return f"It reads 0 with every card visible too, so no layout helps. Move to {_NEWER_DRIVER}."
    return None
