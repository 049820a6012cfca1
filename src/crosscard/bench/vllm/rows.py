"""What the benchmark through vLLM measures, and the results it gives."""

from typing import Literal

import msgspec

from crosscard.bench.rows import BASELINE
from crosscard.sync.report import Report

REQUESTS = 16
_GIB = 1 << 30


class Row(msgspec.Struct, frozen=True):
    key: str
    label: str
    method: Literal["crosscard", "gloo", "ipc"] = "crosscard"
    share: float = 1.0
    """Of the values, changed before each sync."""
    busy: bool = False
    """Whether requests are running, and are kept through the pause."""
    buffer_bytes: int | None = None
    """The size of the `ipc` engine's packed buffer, or None for a handle to each tensor."""


class Task(msgspec.Struct):
    """What the trainer's process is to do."""

    device: str
    nbytes: float
    rows: list[Row]
    repeats: int
    timeout: float
    folder: str


class Result(msgspec.Struct):
    """Each time is a median, in seconds."""

    key: str
    label: str
    seconds: float
    """From the call to a resumed server."""
    pause_seconds: float
    samples: list[float]
    stall_seconds: float | None = None
    """With requests running: the longest gap between two tokens, less the usual gap."""
    report: Report | None = None
    """The report of the median sync."""
    against_gloo: float | None = None
    against_ipc: float | None = None
    """Against the quickest `ipc` row with the same load."""


class Results(msgspec.Struct):
    device: str
    hardware: list[str]
    torch: str
    vllm: str
    server_flags: list[str]
    bytes: int
    tensors: int
    rows: list[Result]


def rows_for(device: str, nbytes: float) -> list[Row]:
    rows = [Row(BASELINE, "gloo, per tensor", "gloo")]
    rows += [Row(f"auto-{percent}", f"crosscard, {percent}%", share=percent / 100) for percent in (100, 10, 1)]
    rows.append(Row("busy-1", "crosscard, 1%, busy", share=0.01, busy=True))
    if device == "cuda":  # vLLM's engine shares memory through CUDA's own handles
        whole = round(1.1 * nbytes)
        rows += [
            Row("ipc", "ipc, per tensor", "ipc"),
            Row("ipc-packed", "ipc, 1 GiB buffer", "ipc", buffer_bytes=_GIB),
            Row("ipc-whole", "ipc, one buffer", "ipc", buffer_bytes=whole),
            Row("busy-ipc", "ipc, one buffer, busy", "ipc", busy=True, buffer_bytes=whole),
        ]
    return rows


def compare(rows: list[Row], results: list[Result]) -> None:
    """Fill in each result's ratios to the baselines that ran under the same load."""
    by_key = {row.key: row for row in rows}

    def quickest(method: str, busy: bool) -> float | None:
        alike = [each.seconds for each in results if (by_key[each.key].method, by_key[each.key].busy) == (method, busy)]
        return min(alike, default=None)

    for result in results:
        gloo, ipc = (quickest(method, by_key[result.key].busy) for method in ("gloo", "ipc"))
        result.against_gloo = gloo and gloo / result.seconds
        result.against_ipc = ipc and ipc / result.seconds
