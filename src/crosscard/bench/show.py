"""A benchmark's results as a table, and as a chart."""

from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from crosscard.bench.grpo import timelines
from crosscard.bench.rows import Result, Results
from crosscard.bench.suites import SUITES
from crosscard.text import printable


def print_table(results: Results) -> None:
    """Narrow enough for 80 columns, with each row on one line."""
    suite, console = SUITES[results.suite], Console(highlight=False)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(suite.timed)
    for heading in suite.columns:
        table.add_column(heading, justify="right", no_wrap=True)
    stages = Table.grid(padding=(0, 2))
    for row in results.rows:
        table.add_row(row.label, *map(_cells(row, results).get, suite.columns))
        if row.report:
            stages.add_row(row.key, ", ".join(f"{name}={_ms(took)}" for name, took in row.report.stages.items()))
    heading = " ".join([f"{_title(results)}, torch {results.torch}", *results.server_flags])
    errors = (Text(f"{row.key} did not run: {printable(row.error)}") for row in results.rows if row.error)
    console.print(Text(printable(heading)), table, suite.note, *errors, sep="\n")
    for line in timelines.as_text(results):
        console.print(Text(line))
    if stages.rows:
        console.print("\nStages in ms (the sender's overlap the receiver's):", stages)


def draw_chart(results: Results, path: Path) -> None:
    figure = timelines.as_figure(results) if results.suite == "grpo" else _bars(results)
    figure.suptitle(_title(results), parse_math=False)
    figure.savefig(path, dpi=130)


def _bars(results: Results) -> Any:
    from matplotlib.figure import Figure

    rows = [row for row in results.rows if row.seconds]
    figure = Figure(figsize=(9, 1.2 + 0.33 * len(rows)), layout="constrained")
    axes = figure.subplots()
    times = [(row.seconds or 0) * 1e3 for row in rows]
    colours = ["#0b6bcb" if row.report else "#9aa3ad" for row in rows]
    bars = axes.barh([row.label for row in rows], times, color=colours)
    ratios = ([f"({ratio:.1f}\N{MULTIPLICATION SIGN} {name})" for name, ratio in row.against.items()] for row in rows)
    labels = [" ".join([f"{ms:,.1f} ms", *each[:1]]) for ms, each in zip(times, ratios, strict=True)]
    axes.bar_label(bars, labels, padding=4)
    axes.set_xscale("log")
    axes.set_xlim(min(times, default=1) / 3, max(times, default=1) * 10)
    axes.set_xlabel("Milliseconds a sync, on a log scale (in brackets, speed against a baseline)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _title(results: Results) -> str:
    if results.suite == "grpo":
        model = f"{results.bytes / 2e6:,.1f}M parameters{' with LoRA' * results.lora}"
        return f"GRPO on {model}, vLLM {results.vllm}, on {' and '.join(results.hardware)}"
    several = f", to {results.receivers} receivers," if results.receivers > 1 else ""
    what = f"into vLLM {results.vllm}" if results.vllm else f"in {results.tensors} bf16 tensors{several}"
    return f"{results.bytes / 1e9:.2f} GB {what} on {' and '.join(results.hardware)}"


def _cells(row: Result, results: Results) -> dict[str, str]:
    if (step := row.step) and row.seconds:
        return {
            "Steps/s": f"{1 / row.seconds:.3f}",
            "Gain": f"{row.against['in-turn']:.2f}x" if "in-turn" in row.against else "",
            "Gen s": f"{step.generating_seconds:.2f}",
            "Train s": f"{step.training_seconds:.2f}",
            "Sync s": f"{step.syncing_seconds:.3f}",
            "Ratio": f"{step.generating_seconds / step.training_seconds:.2f}",
            "Busy %": f"{100 * step.server_busy:.0f}, {100 * step.trainer_busy:.0f}",
            "Longer": f"{row.over_longer:.2f}x" if row.over_longer else "",
        }
    extra = row.extra_host_bytes if results.device == "cpu" else row.extra_card_bytes
    return {
        "ms": _ms(row.seconds) or "not run",
        "Steps/s": "not run",
        "Pause ms": _ms(row.pause_seconds),
        "Held ms": _ms(row.held_seconds),
        "Stall ms": _ms(row.stall_seconds),
        "Sent as": row.report.mode if row.report else "",
        "Wire MB": f"{row.report.wire_bytes / 1e6:,.1f}" if row.report else "",
        "B/change": f"{row.bytes_per_change:.2f}" if row.bytes_per_change else "",
        "Memory": "" if extra is None else f"{extra / results.bytes:.1%}",
    } | {f"vs {method}": f"{ratio:.1f}x" for method, ratio in row.against.items()}


def _ms(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:,.1f}"
