"""`crosscard doctor`'s round of probes. Each runs only where those it depends on have passed."""

import contextlib
import platform
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from crosscard.cards import Inventory, preferred, survey, sysfs
from crosscard.cards.child import Job, probe_timeout, run_children
from crosscard.doctor import remedies, suspicions
from crosscard.doctor.diagnosis import diagnose, merge
from crosscard.doctor.patches import check_patches
from crosscard.doctor.prober import COLLECTIVE, Prober, Site, Software, read_software
from crosscard.doctor.results import FORMAT, LEVEL_ZERO, TORCH, VLLM, Examination, Probe
from crosscard.explain.findings import Finding, finding

_RUNTIME_VARIABLE = re.compile(
    r"(ZE[STXL]?|ONEAPI|SYCL|UR|UMF|CCL|FI|I_MPI|PYTORCH|NCCL|TRITON|VLLM_XPU)_.*|NEO.*|(Force|Enable|Override)[A-Z].*"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER)|LD_(LIBRARY_PATH|PRELOAD)"
)


def examine(env: Mapping[str, str], python: str, progress: Callable[[str], None]) -> Examination:
    software = read_software(python, env)
    progress("listing cards")
    inventories = survey(env, python)
    inventory = preferred(inventories)
    if inventory and not inventory.visible:
        inventory = None
    prober = Prober(inventory, env, progress)
    has_torch = software.torch_device == prober.device
    usable = _probe_cards(prober, inventory, python, has_torch) if inventory else []
    if has_torch and usable:
        if prober.device == "xpu" and "vllm" in software.versions:
            _probe_vllm_memory(prober, usable[:2][-1], python)
        _probe_transports(prober, usable[:2], python)
    probes = prober.probes
    if software.torch_device and not (has_torch and inventory):
        on_cpu = Prober(None, env, progress)
        on_cpu.group("sync", "shm", [Site(0, None, python)] * 2)
        probes += on_cpu.probes

    problems = [problem for found in inventories for problem in found.problems]
    findings = [finding(problem.id, problem.text) for problem in problems if not problem.minor]
    findings += _check_visibility(inventories, inventory, software)
    notes = _scope_notes(inventory, software, anything_listed=any(f.cards or f.problems for f in inventories))
    notes += [problem.text for problem in problems if problem.minor]
    notes += [f"The {f.device} cards were not probed." for f in inventories if f.visible and f is not inventory]
    for suspicion, stands in _suspicions(inventories[0], software, probes):
        if stands:
            findings.append(suspicion)
        else:
            notes += [f"{line} No probe failed because of it." for line in suspicion.evidence]
    if not any(probe.status == "hang" for probe in probes):  # importing vLLM would wait on the same driver
        patch_notes, patch_findings = check_patches(software.versions, python, env, progress)
        notes, findings = notes + patch_notes, findings + patch_findings
    return Examination(
        format=FORMAT,
        versions=_versions(inventories, software, python),
        env={name: env[name] for name in sorted(env) if _RUNTIME_VARIABLE.fullmatch(name)},
        cards=[card for found in inventories for card in found.cards],
        probes=probes,
        notes=notes,
        findings=merge([*findings, *diagnose(probes)]),
        command=_command(prober.device, usable, probes),
    )


def _probe_cards(prober: Prober, inventory: Inventory, python: str, has_torch: bool) -> list[int]:
    """Returns the cards that work alone, and are worth running a role on."""
    layers = [LEVEL_ZERO] * (inventory.device == "xpu") + [TORCH] * has_torch
    discrete = [index for index, card in enumerate(inventory.visible) if not card.integrated]
    wanted = discrete or list(range(len(inventory.visible)))
    good = list(range(len(inventory.visible)))
    for layer in layers:
        sites = [Site(index, (index,), python) for index in good if layer == LEVEL_ZERO or index in wanted]
        results = prober.each("allocate", layer, sites)
        good = [site.card for site, probe in zip(sites, results, strict=True) if not probe.failed]
    usable = [index for index in good if index in wanted]

    group = tuple(index for index in usable if index < len(inventory.together))
    if len(group) > 1 and layers and not _hangs(inventory):
        shown = None if len(group) == len(inventory.together) else group
        _probe_together(prober, [Site(index, shown, python) for index in group], layers)
    return usable


def _hangs(inventory: Inventory) -> bool:
    """With every card visible. Another probe like that would only wait out its deadline."""
    return any(problem.id == "driver-hang" for problem in inventory.problems)


def _probe_together(prober: Prober, sites: Sequence[Site], layers: Sequence[str]) -> None:
    failures: list[tuple[Site, Probe]] = []
    for layer in layers:
        results = prober.each("allocate", layer, sites)
        failures += [(site, probe) for site, probe in zip(sites, results, strict=True) if probe.failed]
        if any(probe.status == "hang" for probe in results):
            return
    if failures:
        site, probe = failures[-1]  # Through torch where that failed, since most remedies act above Level Zero.
        if prober.device == "xpu":
            settings = (*remedies.PROMISING["allocate"], *remedies.OFTEN_SUGGESTED)
            prober.each("allocate", probe.layer, [replace(site, setting=setting) for setting in settings])
        return

    if prober.device == "xpu" and prober.each("host-ram", layers[-1], sites[:1])[0].status == "fail":
        prober.each("host-ram", layers[-1], [replace(sites[0], setting=s) for s in remedies.PROMISING["host-ram"]])
    neighbours = [site.card for site in (*sites[1:], sites[0])]
    for layer in layers:
        if any(probe.status == "hang" for probe in prober.each("peer-copy", layer, sites, neighbours)):
            return
    if TORCH in layers:
        prober.group("broadcast", COLLECTIVE[prober.device], sites[:2])


def _probe_vllm_memory(prober: Prober, card: int, python: str) -> None:
    """On the card that the printed command gives the server. A false zero is looked for again with no mask."""
    [masked] = prober.each("free-memory", VLLM, [Site(card, (card,), python)])
    together = [probe for probe in prober.probes if (probe.name, probe.visible) == ("allocate", "together")]
    if masked.read_zero and any(probe.cards == masked.cards for probe in together) and _cleared(together):
        prober.each("free-memory", VLLM, [Site(card, None, python)])


def _cleared(results: Sequence[Probe]) -> bool:
    return bool(results) and not any(probe.failed for probe in results)


def _probe_transports(prober: Prober, cards: Sequence[int], python: str) -> None:
    masked = [Site(index, (index,), python) for index in (cards[0], cards[-1])]
    # The sync goes first: a masked collective may hang, and leave a card unfit for whatever follows.
    prober.group("sync", "shm", masked)
    if len(cards) > 1:
        prober.group("broadcast", COLLECTIVE[prober.device], masked)


def _check_visibility(inventories: Sequence[Inventory], used: Inventory | None, software: Software) -> list[Finding]:
    intel = inventories[0]
    if used is intel and all(card.integrated for card in intel.visible):
        hidden = [f"The environment hides {card}." for card in intel.cards if not card.integrated]
        return [finding("igpu-selected", *hidden)] if hidden else []
    if used is None and (hidden := [f"The environment hides {card}." for each in inventories for card in each.cards]):
        return [finding("no-device", *hidden)]
    if software.torch_device == "xpu" and not intel.cards and all(problem.minor for problem in intel.problems):
        return [finding("no-device", "torch is built for XPU, but Level Zero lists no Intel GPU.")]
    return []


def _scope_notes(inventory: Inventory | None, software: Software, anything_listed: bool) -> list[str]:
    notes = [] if anything_listed else ["Found no Intel or NVIDIA GPU. crosscard can still run on the CPU."]
    if software.torch_device is None:
        notes.append("This Python has no torch, so the probes that need it did not run. --python names another.")
    elif inventory and software.torch_device != inventory.device:
        notes.append(
            f"This Python's torch is built for {software.torch_device}, so it cannot use the {inventory.device} cards "
            "and its probes did not run on them. --python names another."
        )
    if inventory and len(inventory.visible) == 1:
        notes.append("One card is visible, so the probes that need two did not run.")
    return notes


def _suspicions(intel: Inventory, software: Software, probes: Sequence[Probe]) -> list[tuple[Finding, bool]]:
    """Each with whether it stands."""
    first = [probe for probe in probes if probe.name == "allocate" and not probe.setting]
    driver_cleared = _cleared([probe for probe in first if probe.visible == "together"])
    runtime_cleared = _cleared([probe for probe in first if (probe.layer, probe.visible) == (TORCH, "alone")])
    unmasked = [probe for probe in probes if (probe.layer, probe.visible) == ("xccl", "together")]
    checked = [(found, not driver_cleared) for found in suspicions.suspect_driver(intel.visible, platform.release())]
    checked += [(f, not runtime_cleared) for f in suspicions.shadowed_runtime(software.library_folder, intel.env)]
    if len(intel.visible) > 1:
        checked += [(found, any(probe.failed for probe in unmasked)) for found in suspicions.ipc_exchange(intel.env)]
    return checked


def _versions(inventories: Sequence[Inventory], software: Software, python: str) -> dict[str, str]:
    versions = {"kernel": platform.release()}
    with contextlib.suppress(OSError):
        versions["os"] = platform.freedesktop_os_release()["PRETTY_NAME"]
    for found, label in zip(inventories, ("compute runtime build", "nvidia driver"), strict=True):
        if builds := sorted({card.driver_build for card in found.cards if card.driver_build}):
            versions[label] = ", ".join(builds)
    intel = inventories[0]
    if drivers := sorted(filter(None, {sysfs.kernel_driver(pci) for pci in sysfs.intel_gpus()})):
        versions["kernel driver"] = ", ".join(drivers)
    if intel.visible and not _hangs(intel):
        job = Job("doctor.probes.level_zero:libraries", intel.env, python=python)
        versions |= run_children([job], probe_timeout(intel.env))[0].value or {}
    return versions | software.versions


def _command(device: str, usable: Sequence[int], probes: Sequence[Probe]) -> str | None:
    server, trainer = '--server "vllm serve MODEL"', '--trainer "python train.py"'
    layouts = {"alone": "mask", "together": "index"} if 0 in usable[:1] else {"alone": "mask"}
    if any(probe.read_zero for probe in probes):
        read = [probe.visible for probe in probes if probe.name == "free-memory" and probe.status == "pass"]
        layouts = {visible: layout for visible, layout in layouts.items() if visible in read}
    if not layouts:
        return None
    if len(usable) == 1:
        return f"crosscard run --device {device} {server} --server-cards {usable[0]}"
    placed = f"--device cpu {server} {trainer}"
    if usable:
        placed = f"--device {device} {server} --server-cards {usable[1]} {trainer} --trainer-cards {usable[0]}"
    if not any(probe.name == "sync" and probe.failed for probe in probes):
        return f"crosscard run {placed} --layout {next(iter(layouts.values()))} --transport shm"
    for probe in probes:
        if probe.name == "broadcast" and probe.status == "pass" and probe.visible in layouts:
            return f"crosscard run {placed} --layout {layouts[probe.visible]} --transport {probe.layer}"
    return None
