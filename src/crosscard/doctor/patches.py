"""Reports which of crosscard's patches fit the vLLM and TRL of an environment."""

from collections.abc import Callable, Mapping

from crosscard.cards.child import Job, probe_timeout, run_children
from crosscard.explain.findings import Finding, finding
from crosscard.integrations import patching


def check_patches(
    versions: Mapping[str, str], python: str, env: Mapping[str, str], progress: Callable[[str], None]
) -> tuple[list[str], list[Finding]]:
    """Notes on each of the two that `versions` lists, and a finding if a patch that a sync needs is missing."""
    packages = [package for package in ("vllm", "trl") if package in versions]
    if not packages:
        return [], []
    names = " and ".join(packages)
    if "crosscard" not in versions:
        return [f"This Python has {names} and no crosscard, so crosscard's patches were not tried."], []
    progress(f"patching {names}")
    jobs = [Job("doctor.probes.patches:states", env, {"package": package}, python) for package in packages]
    notes: list[str] = []
    missing: list[str] = []
    for package, outcome in zip(packages, run_children(jobs, probe_timeout(env)), strict=True):
        release = f"{package} {versions[package]}"
        if outcome.status != "ok":
            notes.append(f"The patches of {release} could not be tried: {outcome.detail}")
            continue
        applied = [name for name, (state, *_) in outcome.value.items() if state == patching.APPLIED]
        notes.append(f"Patches that apply to {release}: {', '.join(applied) or 'none'}.")
        for state, if_missing, description in outcome.value.values():
            if state.startswith(patching.MISSING):
                (notes if if_missing == "report" else missing).append(description)
    return notes, [finding("patch-missing", *missing)] if missing else []
