"""The benchmark's results as a table, and as a chart."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from crosscard.bench.rows import Result, Results
from crosscard.bench.vllm.rows import Result as ServerResult
from crosscard.sync.report import Report
from crosscard.text import printable


def title(results: Results) -> str:
    several = f", to {results.receivers} receivers," if results.receivers > 1 else ""
    return (
        f"{results.bytes / 1e9:.2f} GB in {results.tensors} bf16 tensors{several} on {' and '.join(results.hardware)}"
    )


def print_table(results: Results) -> None:
    table = new_table("Path", "ms", "vs gloo", "Sent as", "Wire MB", "B/change")
    for result in results.rows:
        table.add_row(result.label, *_cells(result))
    console = Console()
    console.print(Text(printable(f"{title(results)}, torch {results.torch}. Medians; every sync checked bit for bit.")))
    console.print(table)
    for result in results.rows:
        if result.error:
            console.print(Text(f"{result.key} did not run: {printable(result.error)}"))
    print_stages(console, {result.key: result.report for result in results.rows})


def new_table(label: str, *figures: str) -> Table:
    """Narrow enough for 80 columns, with each row on one line."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(label)
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def print_stages(console: Console, reports: Mapping[str, Report | None]) -> None:
    grid = Table.grid(padding=(0, 2))
    for key, report in reports.items():
        if report:
            stages = (f"{name}={milliseconds(seconds)}" for name, seconds in report.stages.items())
            grid.add_row(key, ", ".join(stages))
    if grid.rows:
        console.print("\nStages in ms (the sender's overlap the receiver's):", grid)


def milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:,.1f}"


def ratio(value: float | None) -> str:
    return f"{value:.1f}x" if value else ""


def _cells(result: Result) -> list[str]:
    report = result.report
    return [
        milliseconds(result.seconds) or "not run",
        ratio(result.against_gloo),
        report.mode if report else "",
        f"{report.wire_bytes / 1e6:,.1f}" if report else "",
        f"{result.bytes_per_change:.2f}" if result.bytes_per_change else "",
    ]


def draw_chart(results: Results, path: Path) -> None:
    draw_bars(title(results), results.rows, path)


def draw_bars(heading: str, results: Sequence[Result | ServerResult], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [result for result in results if result.seconds]
    figure = Figure(figsize=(9, 1.2 + 0.33 * len(rows)), layout="constrained")
    axes = figure.subplots()
    times = [(result.seconds or 0) * 1e3 for result in rows]
    colours = ["#0b6bcb" if result.report else "#9aa3ad" for result in rows]
    bars = axes.barh([result.label for result in rows], times, color=colours)
    ratios = [f" ({result.against_gloo:.1f}\N{MULTIPLICATION SIGN})" if result.against_gloo else "" for result in rows]
    axes.bar_label(bars, [f"{ms:,.1f} ms{ratio}" for ms, ratio in zip(times, ratios, strict=True)], padding=4)
    axes.set_xscale("log")
    axes.set_xlim(min(times, default=1) / 3, max(times, default=1) * 8)
    axes.set_xlabel("Milliseconds a sync, on a log scale (in brackets, speed against gloo)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(heading, parse_math=False)
    figure.savefig(path, dpi=130)
