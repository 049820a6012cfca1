"""What a benchmark measures, and the results it gives."""

from pathlib import Path
from typing import Literal

import msgspec

from crosscard import Report

SuiteName = Literal["transport", "vllm", "lora", "grpo"]
Span = tuple[float, float]


class Row(msgspec.Struct, frozen=True):
    """One way to move the weights, or to train, to be timed."""

    key: str
    label: str
    method: str = "crosscard"
    """Which of its suite's methods."""
    against: tuple[str, ...] = ("gloo", "ipc")
    """The methods that are its baselines."""
    share: float = 1.0
    """Of the values, changed before each sync."""
    launch: Literal["plain", "all-cards", "ipc", "sparse-disk", "fp16", "fp8", "large-cache", "colocated"] = "plain"
    """Rows that need their processes started in another way run apart."""
    transport: Literal["shm", "xccl", "nccl", "gloo"] = "shm"
    delta: bool | Literal["auto"] = False
    pinned: bool = True
    stream: bool = False
    module: Literal["bfloat16", "float32"] | None = None
    """The trainer holds a Transformers model of this dtype, and not a mapping."""
    idle_seconds: float = 0.05
    """Before each sync of a server."""
    pause: Literal["wait", "keep", "continue"] = "wait"
    """With any but `wait`, requests are running."""
    background: bool = False
    """Whether the call is `send_async`."""
    buffer_bytes: int | None = None
    """The size of the `ipc` engine's packed buffer, or None for a handle to each tensor."""
    balance: float = 1.0
    """The time to generate over the time to train, as it is aimed for."""

    @property
    def busy(self) -> bool:
        return self.pause != "wait"

    @property
    def needs_slot(self) -> bool:
        """Whether the server must run with --enable-lora."""
        return self.method in ("file", "adapter")


class Task(msgspec.Struct, frozen=True):
    """What a benchmark's processes are to do."""

    suite: SuiteName
    device: str
    nbytes: float
    repeats: int
    timeout: float
    receivers: int = 1
    rows: list[Row] = []
    folder: str = ""
    lora: bool = False
    server_flags: list[str] = []
    completions: list[tuple[float, int]] = []
    """The length that earlier rows found for each balance."""


class Step(msgspec.Struct):
    """The mean step of training."""

    samples: int
    prompt_tokens: int
    completion_tokens: int
    generating_seconds: float
    training_seconds: float
    """With rewards, tokenising and scoring: all that the trainer does but sync and wait for samples."""
    syncing_seconds: float
    server_busy: float
    trainer_busy: float
    spans: dict[str, list[Span]]
    """When each of generating, training and syncing ran, over all the timed steps."""


class Result(msgspec.Struct):
    """What was measured for one row. Each time is in seconds: the median sync's, or the mean step's."""

    key: str
    label: str
    seconds: float | None = None
    samples: list[float] = []
    report: Report | None = None
    """The sender's report of the median sync."""
    against: dict[str, float] = {}
    """How many times as fast as the quickest row of each baseline method under the same load."""
    pause_seconds: float | None = None
    stall_seconds: float | None = None
    """With requests running: the longest gap between two tokens, less the usual gap."""
    held_seconds: float | None = None
    """How long `send_async` held the trainer."""
    bytes_per_change: float | None = None
    extra_host_bytes: int | None = None
    extra_card_bytes: int | None = None
    """The most that any one process, but a server, took beyond its weights."""
    error: str | None = None
    step: Step | None = None
    over_longer: float | None = None
    """An overlapped step, over the longer of generating and training when they run in turn."""


class Results(msgspec.Struct):
    """A whole run, as `bench --json` prints it."""

    suite: SuiteName
    device: str
    hardware: list[str]
    torch: str
    bytes: int
    tensors: int
    rows: list[Result]
    receivers: int = 1
    vllm: str | None = None
    server_flags: list[str] = []
    lora: bool = False


def shared_file(folder: Path) -> Path:
    return Path("/dev/shm", f"{folder.name}.safetensors")


def compare(rows: list[Row], results: list[Result]) -> None:
    """Fill in each result's ratios to its baselines."""
    by_key = {row.key: row for row in rows}
    timed = [(by_key[result.key], result, result.seconds) for result in results if result.seconds]
    for row, result, seconds in timed:
        alike = [each for each in timed if (each[0].busy, each[0].balance) == (row.busy, row.balance)]
        for method in row.against:
            if baselines := [took for other, _, took in alike if other.method == method]:
                result.against[method] = min(baselines) / seconds
        for other, baseline, _ in alike:
            if (row.method, other.method) == ("overlapped", "in-turn") and (step := baseline.step):
                result.over_longer = seconds / max(step.generating_seconds, step.training_seconds)
