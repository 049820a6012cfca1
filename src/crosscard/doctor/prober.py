"""Starts probes in child processes, and keeps their results."""

import re
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import psutil

from crosscard.cards import Inventory, apply_changes
from crosscard.cards.child import Job, Outcome, probe_timeout, run_children
from crosscard.doctor import remedies
from crosscard.doctor.probes import Unavailable
from crosscard.doctor.results import LEVEL_ZERO, Name, Probe, Status
from crosscard.errors import UsageError

OUT_OF_MEMORY = re.compile(r"OUT_OF_(DEVICE_MEMORY|HOST_MEMORY|RESOURCES)|out of memory", re.IGNORECASE)
COLLECTIVE = {"xpu": "xccl", "cuda": "nccl", "cpu": "gloo"}

_AT_ONCE = 4
_COPY_BYTES = 8 << 20
_RAM_STEP_BYTES = 256 << 20
_OUTPUT_CHARACTERS = 2000
_LONGEST_TEMPORARY_FOLDER = 60  # A socket's path holds 107 bytes.
_FUNCTIONS = {
    "allocate": "allocate",
    "host-ram": "watch_host_ram",
    "peer-copy": "copy_to_peer",
    "free-memory": "read_as_vllm",
}


@dataclass(frozen=True)
class Site:
    """Where one probe process runs. Cards are indices under the user's environment."""

    card: int
    shown: tuple[int, ...] | None
    """The cards it sees. None leaves the user's environment as it is."""
    python: str = sys.executable
    changes: Mapping[str, str | None] = field(default_factory=dict)
    """Those that the user typed in front of a role's command."""
    setting: str = ""


class Software(msgspec.Struct, frozen=True):
    """What is installed for the interpreter being probed."""

    versions: dict[str, str]
    torch_device: str | None
    """What torch was built for. None without torch."""
    library_folder: str


def read_software(python: str, env: Mapping[str, str]) -> Software:
    [outcome] = run_children([Job("doctor.probes.software:describe", env, python=python)], probe_timeout(env))
    if outcome.status != "ok":
        said = outcome.output.strip().rpartition("\n")[2] or outcome.detail
        raise UsageError(f"Cannot probe with {python!r}: {said}. Name a Python interpreter, 3.10 or later.")
    return msgspec.convert(outcome.value, Software)


class Prober:
    """Probes the cards of `inventory`, or the CPU when that is None. No experiment is run twice."""

    def __init__(self, inventory: Inventory | None, env: Mapping[str, str], progress: Callable[[str], None]) -> None:
        self._inventory = inventory
        self._env = env
        self._progress = progress
        self._timeout = probe_timeout(env)
        self._done: dict[str, Probe] = {}
        self.device: str = inventory.device if inventory else "cpu"

    @property
    def probes(self) -> list[Probe]:
        return list(self._done.values())

    def each(self, name: Name, layer: str, sites: Sequence[Site], peers: Sequence[int] = ()) -> list[Probe]:
        """One process a site, none of which waits for another. A peer copy goes to the site's card in `peers`."""
        targets = [(peers[at],) if peers else () for at in range(len(sites))]
        keys = [repr((name, layer, site, target)) for site, target in zip(sites, targets, strict=True)]
        fresh = [at for at, key in enumerate(keys) if key not in self._done]
        at_once = 1 if name == "host-ram" else _AT_ONCE  # They would see each other's use of the host's RAM.
        for start in range(0, len(fresh), at_once):
            batch = fresh[start : start + at_once]
            blanks = [self._announce(name, layer, [sites[at]], targets[at]) for at in batch]
            outcomes = run_children(
                [self._lone_job(name, layer, sites[at], targets[at]) for at in batch], self._timeout
            )
            for at, blank, outcome in zip(batch, blanks, outcomes, strict=True):
                probe = _fill(blank, [outcome])
                if name == "host-ram" and OUT_OF_MEMORY.search(probe.detail):
                    probe = msgspec.structs.replace(probe, status="skip", detail="the card is too full to measure it")
                elif not probe.setting and (OUT_OF_MEMORY.search(probe.detail) or probe.read_zero):
                    probe = msgspec.structs.replace(probe, free_bytes=self._free_bytes(sites[at]))
                self._done[keys[at]] = probe
        return [self._done[key] for key in keys]

    def group(self, name: Name, transport: str, sites: Sequence[Site]) -> Probe:
        """A broadcast or a sync from the first site to the others."""
        key = repr((name, transport, sites))
        if key not in self._done:
            blank = self._announce(name, transport, sites)
            parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"
            with tempfile.TemporaryDirectory(prefix="crosscard-", dir=parent) as folder:
                shared = {"device": self.device, "folder": folder, "ranks": len(sites), "size": _COPY_BYTES}
                shared |= {"backend": transport} if name == "broadcast" else {"transport": transport}
                jobs = [self._job(f"pytorch:{name}", site, rank=rank, **shared) for rank, site in enumerate(sites)]
                self._done[key] = _fill(blank, run_children(jobs, self._timeout, partners=True))
        return self._done[key]

    def _shown(self, site: Site) -> tuple[int, ...]:
        return site.shown or tuple(range(len(self._inventory.together) if self._inventory else 1))

    def _announce(self, name: Name, layer: str, sites: Sequence[Site], peers: Sequence[int] = ()) -> Probe:
        indices = [*(site.card for site in sites), *peers]
        cards = tuple(dict.fromkeys(f"{self.device}:{index}" if self._inventory else "cpu" for index in indices))
        together = len(self._shown(sites[0])) > 1 and all(set(indices) <= set(self._shown(site)) for site in sites)
        setting = " ".join(dict.fromkeys(word for site in sites for word in site.setting.split()))
        blank = Probe(name, layer, cards, "together" if together else "alone", "skip", setting)
        self._progress(f"probing {blank.title}")
        return blank

    def _lone_job(self, name: Name, layer: str, site: Site, peers: Sequence[int]) -> Job:
        arguments: dict[str, Any] = {} if layer == LEVEL_ZERO else {"device": self.device}
        if name == "peer-copy":
            arguments |= {"peer": self._shown(site).index(peers[0]), "size": _COPY_BYTES}
        elif name == "host-ram" and self._inventory:
            # Seven steps then take under a quarter of the card's free memory, and of the RAM that a mirror would need.
            card_bytes = self._free_bytes(site) or self._inventory.visible[site.card].memory_bytes or 4 << 30
            arguments["size"] = min(_RAM_STEP_BYTES, card_bytes // 32, psutil.virtual_memory().available // 32)
        return self._job(f"{'level_zero' if layer == LEVEL_ZERO else 'pytorch'}:{_FUNCTIONS[name]}", site, **arguments)

    def _job(self, function: str, site: Site, **arguments: Any) -> Job:
        shown = self._shown(site)
        mask = self._inventory.show(site.shown) if self._inventory and site.shown else {}
        env = apply_changes(self._env, {**site.changes, **mask, **remedies.variables(site.setting)})
        uuids = [self._inventory.visible[index].uuid for index in shown] if self._inventory else []
        index = shown.index(site.card) if self._inventory else 0
        return Job(f"doctor.probes.{function}", env, {"shown": uuids, "index": index, **arguments}, site.python)

    def _free_bytes(self, site: Site) -> int | None:
        if self._inventory is None:
            return None
        job = Job(f"cards.{'level_zero' if self.device == 'xpu' else 'nvml'}:free_memory", self._env)
        free: dict[str | None, int] = run_children([job], self._timeout)[0].value or {}
        return free.get(self._inventory.visible[site.card].pci)


def _fill(blank: Probe, outcomes: Sequence[Outcome]) -> Probe:
    """The probe's result is that of the process that says most about a failure."""
    results = [(*_read(outcome), outcome.output) for outcome in outcomes if outcome.status != "stopped"]
    order = ("crash", "fail", "error", "hang", "skip", "pass")
    status, detail, output = min(results, key=lambda result: order.index(result[0]))
    output = "" if status in ("pass", "skip") else output[-_OUTPUT_CHARACTERS:]
    return msgspec.structs.replace(blank, status=status, detail=detail, output=output)


def _read(outcome: Outcome) -> tuple[Status, str]:
    if outcome.status == "ok":
        return outcome.value["status"], outcome.value.get("detail", "")
    if outcome.error == Unavailable.__name__:
        return "skip", outcome.detail
    if outcome.status == "error":
        ours = outcome.error in ("LevelZeroError", "LookupError")
        return "error", outcome.detail if ours else f"{outcome.error}: {outcome.detail}"
    return "hang" if outcome.status == "hang" else "crash", outcome.detail
