"""The benchmark's results as a table, and as a chart."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from crosscard.bench.rows import Result, Results
from crosscard.text import printable


def title(results: Results) -> str:
    several = f", to {results.receivers} receivers," if results.receivers > 1 else ""
    return (
        f"{results.bytes / 1e9:.2f} GB in {results.tensors} bf16 tensors{several} on {' and '.join(results.hardware)}"
    )


def print_table(results: Results) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("Path")
    for heading in "ms", "vs gloo", "Sent as", "Changed", "Wire MB", "B/change":
        table.add_column(heading, justify="right", no_wrap=True)
    for result in results.rows:
        table.add_row(result.label, *_cells(result))
    console = Console()
    console.print(Text(printable(f"{title(results)}, torch {results.torch}. Medians; every sync checked bit for bit.")))
    console.print(table)
    console.print("Stages in ms (the sender's overlap the receiver's; no server is paused here):")
    for result in results.rows:
        if result.error:
            console.print(Text(f"  {result.key} did not run: {printable(result.error)}"), soft_wrap=True)
        elif result.report:
            stages = ", ".join(f"{name} {seconds * 1e3:.1f}" for name, seconds in result.report.stages.items())
            console.print(Text(f"  {result.key}: {stages}"), soft_wrap=True)


def _cells(result: Result) -> list[str]:
    report = result.report
    return [
        "not run" if result.seconds is None else f"{result.seconds * 1e3:,.1f}",
        f"{result.against_gloo:.1f}x" if result.against_gloo else "",
        report.mode if report else "",
        f"{report.changed:.1%}" if report and report.changed is not None else "",
        f"{report.wire_bytes / 1e6:,.1f}" if report else "",
        f"{result.bytes_per_change:.2f}" if result.bytes_per_change else "",
    ]


def draw_chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [result for result in results.rows if result.seconds]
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
    figure.suptitle(title(results), parse_math=False)
    figure.savefig(path, dpi=130)
