"""The benchmarks that there are. A new one is an entry here, and a `Rig` that times its rows."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from crosscard.bench.grpo import model as grpo_model
from crosscard.bench.rows import Row, SuiteName, Task
from crosscard.bench.shapes import Group, decoder_shapes
from crosscard.bench.vllm.command import LEARNING_RATE, RANK, REQUESTS, vllm_release
from crosscard.bench.vllm.model import groups_for


class Suite(NamedTuple):
    """`rows` is told whether each process can have a card of its own. `rig` is imported only where it runs."""

    rows: Callable[[Task, bool], list[Row]]
    rig: str
    shapes: Callable[[float], list[Group]]
    columns: tuple[str, ...]
    note: str
    served: bool = True
    """Whether the receiver is a vLLM server."""
    timed: str = "Sync"


def _transport_rows(task: Task, several_cards: bool) -> list[Row]:
    card = task.device != "cpu"
    rows = [
        Row("link", "The link alone, one way" if card else "One memory copy", "link"),
        Row("gloo", "gloo, per tensor", "gloo"),
        Row("gloo-in-flight", "gloo, all in flight", "gloo-in-flight"),
        Row("safetensors", "safetensors in /dev/shm", "safetensors"),
        Row("dense", "crosscard dense, pinned ring" if card else "crosscard dense"),
    ]
    if card:
        rows.insert(1, Row("duplex", "The link alone, both ways", "duplex"))
        rows.append(Row("buffered", "crosscard dense, pinned buffers", pinned=False))
    rows.append(Row("over-gloo", "crosscard dense over gloo", transport="gloo"))
    if card and several_cards:
        native: Literal["xccl", "nccl"] = "xccl" if task.device == "xpu" else "nccl"
        rows.append(Row(f"over-{native}", f"crosscard dense over {native}", launch="all-cards", transport=native))
    for percent in 100, 10, 3, 1:
        share = percent / 100
        rows.append(Row(f"auto-{percent}", f"crosscard, {percent}% changed", delta="auto", share=share))
        if not card:  # here `auto` may prefer dense, so show what it chose between
            rows.append(Row(f"delta-{percent}", f"crosscard, {percent}%, delta=True", delta=True, share=share))
    rows.append(Row("stream-1", "crosscard, 1%, as a stream", delta="auto", share=0.01, stream=True))
    return rows


def _vllm_rows(task: Task, several_cards: bool) -> list[Row]:
    rows = [Row("gloo", "gloo, per tensor", "gloo")]
    rows += [Row(f"auto-{percent}", f"crosscard, {percent}%", share=percent / 100) for percent in (100, 10)]
    rows.append(Row("auto-1", "crosscard, 1%", share=0.01, against=("gloo", "ipc", "sparse-disk")))
    rows.append(Row("async-1", "crosscard, 1%, async", share=0.01, background=True))
    if vllm_release() >= (0, 21):  # which can keep requests through a pause
        rows.append(Row("busy-1", "crosscard, 1%, busy", share=0.01, pause="keep"))
        rows.append(Row("continue-1", "crosscard, 1%, continue", share=0.01, pause="continue"))
    ours = partial(Row, against=(), share=0.01)  # the baselines all send bf16 into bf16
    rows += [
        ours("module-1", "Module, 1%, after 1 s", module="bfloat16", idle_seconds=1),
        ours("fp32", "fp32 Module, 1.6%", module="float32", share=0.016),
        ours("fp32-stream", "fp32 stream, 1.6%", module="float32", share=0.016, stream=True),
        ours("fp32-fp16", "fp32 into fp16, 8.5%", module="float32", share=0.085, launch="fp16"),
    ]
    if task.device != "cpu" and vllm_release() >= (0, 21):
        rows.append(ours("fp8", "Module into fp8, 1%", module="bfloat16", launch="fp8"))
        rows.append(ours("fp32-fp8", "fp32 into fp8, 1%", module="float32", launch="fp8"))
    if task.device != "cpu":
        rows.append(ours("large-cache", "1%, a large KV cache", launch="large-cache"))
    if vllm_release() >= (0, 35):
        rows.append(Row("sparse-disk", "sparse_disk, 1%", "sparse-disk", ("gloo",), 0.01, "sparse-disk"))
    if task.device == "cuda" and vllm_release() >= (0, 31):  # vLLM's engine shares memory through CUDA's own handles
        whole = round(1.1 * task.nbytes)
        rows += [
            Row("ipc", "ipc, per tensor", "ipc", launch="ipc"),
            Row("ipc-packed", "ipc, 1 GiB buffer", "ipc", launch="ipc", buffer_bytes=1 << 30),
            Row("ipc-whole", "ipc, one buffer", "ipc", launch="ipc", buffer_bytes=whole),
            Row("busy-ipc", "ipc, one buffer, busy", "ipc", launch="ipc", buffer_bytes=whole, pause="keep"),
        ]
    return rows


def _lora_rows(task: Task, several_cards: bool) -> list[Row]:
    return [
        Row("file", "file, load_lora_adapter", "file"),
        Row("adapter", "crosscard, adapter", "adapter", against=("file",)),
        Row("dense", "crosscard, dense", "dense"),
        Row("merge", "crosscard, merged", "merge", against=("dense",)),
    ]


def _grpo_rows(task: Task, several_cards: bool) -> list[Row]:
    rows = []
    for name, balance in {"1:1": 1.0, "1:3": 1 / 3, "3:1": 3.0}.items():
        rows += [
            Row(f"in-turn-{name}", f"{name}, in turn", "in-turn", (), balance=balance),
            Row(f"overlapped-{name}", f"{name}, overlapped", "overlapped", ("in-turn", "colocated"), balance=balance),
            Row(
                f"colocated-{name}",
                f"{name}, colocated",
                "colocated",
                ("in-turn",),
                launch="colocated",
                balance=balance,
            ),
        ]
    return rows


SUITES: dict[SuiteName, Suite] = {
    "transport": Suite(
        _transport_rows,
        "crosscard.bench.methods:TransportRig",
        decoder_shapes,
        ("ms", "vs gloo", "Sent as", "Wire MB", "B/change"),
        "Medians; every sync checked bit for bit.",
        served=False,
    ),
    "vllm": Suite(
        _vllm_rows,
        "crosscard.bench.vllm.methods:ServerRig",
        groups_for,
        ("ms", "Pause ms", "Held ms", "Stall ms", "vs ipc", "vs gloo"),
        f"Medians; every sync checked bit for bit. A percentage is the share of values changed. Busy is {REQUESTS} "
        "requests kept through the pause, and continue the same without computing their caches again. Their stall is "
        "the longest gap between tokens, less the usual gap. Held is the time until send_async returns.",
    ),
    "lora": Suite(
        _lora_rows,
        "crosscard.bench.vllm.lora:LoraRig",
        groups_for,
        ("ms", "Pause ms", "vs file", "vs dense", "Wire MB", "Memory"),
        f"Medians, for rank {RANK} on all linear layers, with each value moved by {LEARNING_RATE:g} before a sync. "
        "File saves the adapter to /dev/shm. Memory is the most that the trainer held beyond its model, as a share of "
        "the model.",
    ),
    "grpo": Suite(
        _grpo_rows,
        "crosscard.bench.grpo.rig:GrpoRig",
        grpo_model.groups_for,
        ("Steps/s", "Gain", "Gen s", "Train s", "Sync s", "Ratio", "Busy %", "Longer"),
        "Means. Gain is against in turn. Ratio is generating over training, as reached. Busy is the server's share of "
        "the time, and the trainer's. Longer is the step over the longer side in turn. Colocated is TRL with vLLM in "
        "the trainer's process, on its card or on both roles' cores.",
        timed="Step",
    ),
}
