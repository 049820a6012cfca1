"""Places the demo's two processes, runs them and prints each step."""

from __future__ import annotations

import os
from contextlib import closing
from dataclasses import dataclass
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from crosscard.cards import Inventory, apply_changes, preferred, survey
from crosscard.demo.sampler import Sampler
from crosscard.text import printable

if TYPE_CHECKING:
    from crosscard.demo.trainer import Sync

_ROW = "{:>4}  {:>6}  {:<5}  {:>7}  {:>9}  {:>7}  {:>7}  {:<8}"


@dataclass(frozen=True)
class Place:
    """Where one of the demo's processes runs."""

    device_type: str
    name: str
    env: dict[str, str]


def places(inventory: Inventory | None) -> tuple[Place, Place]:
    """The trainer's place and the sampler's: a masked card each, the only card for both, or the CPU."""
    if inventory is None or not inventory.together:
        cpu = Place("cpu", "the CPU", dict(os.environ))
        return cpu, cpu
    trainer, sampler = (
        Place(
            inventory.device,
            f"card {i} ({inventory.visible[i].name})",
            apply_changes(inventory.env, inventory.show([i])),
        )
        for i in (0, min(1, len(inventory.together) - 1))
    )
    return trainer, sampler


def run_demo(model: str, steps: int) -> None:
    # Two processes share the cores, and OpenMP threads that spin while they wait would starve each other.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    here, there = places(preferred(survey()))
    _say(f"Loading {model} in two processes.")
    with TemporaryDirectory(prefix="crosscard-", dir="/tmp") as folder, closing(Sampler(there.env)) as sampler:
        os.environ.clear()
        os.environ.update(here.env)
        # These import torch, so they wait until this process has its mask.
        from crosscard import Sender
        from crosscard.demo.policy import PROMPT, TASK
        from crosscard.demo.trainer import Trainer

        address = os.path.join(folder, "sync")
        with Sender(address, delta=True) as sender:
            # The trainer loads first, so that the model is downloaded once.
            trainer = Trainer(model, here.device_type, sender, sampler)
            device_type = sampler.call("load", model, there.device_type, address)
            _say(f"Trainer: process {os.getpid()}, fp32, on {_where(here, trainer.model.device.type)}")
            _say(f"Sampler: process {sampler.pid}, bf16, on {_where(there, device_type)}")
            _say(f'Task:    continue "{PROMPT}". The reward is {TASK}.\n')
            _say(_ROW.format("step", "reward", "sync", "changed", "sent", "time", "pause", "SHA-256") + "  best answer")
            syncs = [trainer.sync()]
            _say(_row(0, "", syncs[0]))
            for step in range(1, steps + 1):
                reward, best = trainer.step()
                syncs.append(trainer.sync())
                _say(f"{_row(step, f'{reward:.3f}', syncs[-1])}  {best.strip()[:24]!a}")
    _summarise(syncs[1:])
    if device_type == "cpu":
        _say(
            "The demo always sends deltas. Between CPUs a dense copy can be quicker, and the default picks for itself."
        )


def _where(place: Place, device_type: str) -> str:
    return place.name if device_type == place.device_type else f"the CPU, as this torch cannot use {place.name}"


def _row(step: int, reward: str, sync: Sync) -> str:
    report = sync.report
    changed = "" if report.changed is None else f"{report.changed:.2%}"
    sent = f"{report.wire_bytes / 1e6:.2f} MB"
    return _ROW.format(
        step, reward, report.mode, changed, sent, _ms(report.seconds), _ms(sync.pause), sync.fingerprint[:8]
    )


def _summarise(syncs: list[Sync]) -> None:
    reports = [sync.report for sync in syncs]
    last = reports[-1]
    stages = (f"{name} {_ms(median(r.stages[name] for r in reports if name in r.stages))}" for name in last.stages)
    _say(f"\nPath:    {', '.join(last.paths)}")
    _say(f"Stages:  {', '.join(stages)} (medians; the two sides overlap)")
    sent = mean(report.wire_bytes for report in reports)
    _say(f"Sent:    {sent / 1e6:.2f} MB a step, for {last.dense_bytes / 1e6:.2f} MB of weights")
    if last.dense_reason:
        _say(f"Dense:   {last.dense_reason}")
    _say(f"Checked: both processes held the same weights, bit for bit, after each of {len(syncs) + 1} syncs.")


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.0f} ms"


def _say(line: str) -> None:
    print(printable(line).rstrip(" "), flush=True)
