"""What the benchmark through vLLM measures, and the results it gives."""

import re
from importlib.metadata import version
from typing import Literal

import msgspec

from crosscard.bench.rows import BASELINE
from crosscard.protocol import PauseMode
from crosscard.sync.report import Report

REQUESTS = 16
RANK = 16
LEARNING_RATE = 1e-5
_GIB = 1 << 30


class Row(msgspec.Struct, frozen=True):
    """One way to update a vLLM server's weights, to be timed."""

    key: str
    label: str
    method: Literal["crosscard", "gloo", "ipc", "file", "adapter", "dense", "merge"] = "crosscard"
    share: float = 1.0
    """Of the values, changed before each sync."""
    pause: PauseMode = "wait"
    """With any other, requests are running."""
    background: bool = False
    """Whether the call is `send_async`."""
    buffer_bytes: int | None = None
    """The size of the `ipc` engine's packed buffer, or None for a handle to each tensor."""

    @property
    def busy(self) -> bool:
        return self.pause != "wait"

    @property
    def needs_slot(self) -> bool:
        """Whether the server must run with --enable-lora."""
        return self.method in ("file", "adapter")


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
    held_seconds: float | None = None
    """How long `send_async` held the trainer."""
    report: Report | None = None
    """The report of the median sync."""
    against_gloo: float | None = None
    against_ipc: float | None = None
    """Against the quickest `ipc` row with the same load."""
    against_baseline: float | None = None
    """With --lora: the adapter sync against the file, and the merged one against the dense."""
    extra_bytes: int | None = None
    """With --lora: the most memory that the trainer held beyond its model."""


class Results(msgspec.Struct):
    """A whole run, as `bench --vllm --json` prints it."""

    device: str
    hardware: list[str]
    torch: str
    vllm: str
    server_flags: list[str]
    bytes: int
    tensors: int
    rows: list[Result]


def vllm_release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", version("vllm"))[:2]))


def rows_for(device: str, nbytes: float) -> list[Row]:
    rows = [Row(BASELINE, "gloo, per tensor", "gloo")]
    rows += [Row(f"auto-{percent}", f"crosscard, {percent}%", share=percent / 100) for percent in (100, 10, 1)]
    rows.append(Row("async-1", "crosscard, 1%, async", share=0.01, background=True))
    if vllm_release() >= (0, 21):  # which can keep requests through a pause
        rows.append(Row("busy-1", "crosscard, 1%, busy", share=0.01, pause="keep"))
        rows.append(Row("continue-1", "crosscard, 1%, continue", share=0.01, pause="continue"))
    if device == "cuda" and vllm_release() >= (0, 31):  # vLLM's engine shares memory through CUDA's own handles
        whole = round(1.1 * nbytes)
        rows += [
            Row("ipc", "ipc, per tensor", "ipc"),
            Row("ipc-packed", "ipc, 1 GiB buffer", "ipc", buffer_bytes=_GIB),
            Row("ipc-whole", "ipc, one buffer", "ipc", buffer_bytes=whole),
            Row("busy-ipc", "ipc, one buffer, busy", "ipc", pause="keep", buffer_bytes=whole),
        ]
    return rows


def lora_rows() -> list[Row]:
    return [
        Row("file", "file, load_lora_adapter", "file"),
        Row("adapter", "crosscard, adapter", "adapter"),
        Row("dense", "crosscard, dense", "dense"),
        Row("merge", "crosscard, merged", "merge"),
    ]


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
        baseline = quickest({"adapter": "file", "merge": "dense"}.get(by_key[result.key].method, ""), False)
        result.against_baseline = baseline and baseline / result.seconds
