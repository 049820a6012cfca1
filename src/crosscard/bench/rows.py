"""What the benchmark measures, and the results it gives."""

from pathlib import Path
from typing import Literal

import msgspec

from crosscard.sync.report import Report

BASELINE = "gloo"


class Row(msgspec.Struct, frozen=True):
    """One way to move the weights, to be timed."""

    key: str
    label: str
    method: Literal["link", "duplex", "broadcast", "broadcast-in-flight", "safetensors", "crosscard"] = "crosscard"
    transport: Literal["shm", "xccl", "nccl", "gloo"] = "shm"
    delta: bool | Literal["auto"] = False
    share: float = 1.0
    """Of the values, changed before each sync."""
    pinned: bool = True
    stream: bool = False


class Task(msgspec.Struct):
    """What one process is to do."""

    rank: int
    ranks: int
    device: str
    nbytes: float
    rows: list[Row]
    repeats: int
    timeout: float
    folder: str


class Result(msgspec.Struct):
    """What was measured for one row."""

    key: str
    label: str
    seconds: float | None = None
    """The median."""
    samples: list[float] = []
    against_gloo: float | None = None
    report: Report | None = None
    """The sender's report of the median sync."""
    bytes_per_change: float | None = None
    extra_host_bytes: int | None = None
    extra_card_bytes: int | None = None
    """The most that any one process took beyond its weights."""
    error: str | None = None


class Results(msgspec.Struct):
    """A whole run, as `bench --json` prints it."""

    device: str
    hardware: list[str]
    torch: str
    bytes: int
    tensors: int
    receivers: int
    rows: list[Result]


def shared_file(folder: Path) -> Path:
    return Path("/dev/shm", f"{folder.name}.safetensors")


def rows_for(device: str, several_cards: bool) -> list[Row]:
    card = device != "cpu"
    rows = [
        Row("link", "The link alone, one way" if card else "One memory copy", "link"),
        Row(BASELINE, "gloo, per tensor", "broadcast"),
        Row("gloo-in-flight", "gloo, all in flight", "broadcast-in-flight"),
        Row("safetensors", "safetensors in /dev/shm", "safetensors"),
        Row("dense", "crosscard dense, pinned ring" if card else "crosscard dense"),
    ]
    if card:
        rows.insert(1, Row("duplex", "The link alone, both ways", "duplex"))
        rows.append(Row("buffered", "crosscard dense, pinned buffers", pinned=False))
    rows.append(Row("over-gloo", "crosscard dense over gloo", transport="gloo"))
    if card and several_cards:
        native: Literal["xccl", "nccl"] = "xccl" if device == "xpu" else "nccl"
        rows.append(Row(f"over-{native}", f"crosscard dense over {native}", transport=native))
    for percent in 100, 10, 3, 1:
        share = percent / 100
        rows.append(Row(f"auto-{percent}", f"crosscard, {percent}% changed", delta="auto", share=share))
        if not card:  # here `auto` may prefer dense, so show what it chose between
            rows.append(Row(f"delta-{percent}", f"crosscard, {percent}%, delta=True", delta=True, share=share))
    rows.append(Row("stream-1", "crosscard, 1%, as a stream", delta="auto", share=0.01, stream=True))
    return rows
