"""What a suite gives the one loop that times it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch

from crosscard import Report
from crosscard.bench.rows import Result, Row


@dataclass
class Sample:
    """One sync. The loop sets `seconds`, and the rig what else it knows."""

    seconds: float = 0.0
    report: Report | None = None
    pause_seconds: float | None = None
    held_seconds: float | None = None
    stall_seconds: float | None = None

    def note(self, report: Report) -> None:
        self.report, self.pause_seconds = report, report.pause_seconds


Sync = Callable[[Sample], None]


class Rig(Protocol):
    """A process's weights, and the ways to move them. It is made from the task, the device and the rank."""

    def prepare(self, row: Row) -> None:
        """What comes before a row, and counts for neither its time nor its memory."""

    def opened(self, row: Row) -> AbstractContextManager[Sync]:
        """The call to time."""

    def step(self, row: Row, version: int, sample: Sample) -> AbstractContextManager[None]:
        """Surrounds each call: it changes the weights before, and raises afterwards if they did not arrive."""


@runtime_checkable
class OwnLoop(Protocol):
    """A rig whose library runs the loop, and which so times a row itself."""

    def measure(self, row: Row) -> Result: ...


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
