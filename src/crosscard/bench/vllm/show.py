"""The results through vLLM, as a table."""

from rich.console import Console
from rich.text import Text

from crosscard.bench.show import milliseconds, new_table, print_stages, ratio
from crosscard.bench.vllm.rows import REQUESTS, Results
from crosscard.text import printable


def title(results: Results) -> str:
    return f"{results.bytes / 1e9:.2f} GB into vLLM {results.vllm} on {' and '.join(results.hardware)}"


def print_table(results: Results) -> None:
    table = new_table("Sync", "Whole ms", "Pause ms", "Held ms", "Stall ms", "vs ipc", "vs gloo")
    for row in results.rows:
        times = map(milliseconds, (row.seconds, row.pause_seconds, row.held_seconds, row.stall_seconds))
        table.add_row(row.label, *times, ratio(row.against_ipc), ratio(row.against_gloo))
    console = Console()
    console.print(Text(printable(" ".join([f"{title(results)}, torch {results.torch}", *results.server_flags]))))
    console.print(table)
    console.print(
        f"Medians; every sync checked bit for bit. A percentage is the share of values changed. Busy is {REQUESTS} "
        "requests kept through the pause, and continue the same without computing their caches again. "
        "Their stall is the longest gap between tokens, less the usual gap. "
        "Held is the time until send_async returns.",
        highlight=False,
    )
    print_stages(console, {row.key: row.report for row in results.rows})
