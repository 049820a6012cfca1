"""The results through vLLM, as a table."""

from rich.console import Console
from rich.text import Text

from crosscard.bench.show import milliseconds, new_table, print_stages, ratio
from crosscard.bench.vllm.rows import LEARNING_RATE, RANK, REQUESTS, Results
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


def print_lora_table(results: Results) -> None:
    table = new_table("Sync", "Whole ms", "Pause ms", "Speed", "Wire MB", "Memory")
    for row in results.rows:
        wire = f"{row.report.wire_bytes / 1e6:,.1f}" if row.report else ""
        times = milliseconds(row.seconds), milliseconds(row.pause_seconds or None)
        table.add_row(
            row.label, *times, ratio(row.against_baseline), wire, f"{(row.extra_bytes or 0) / results.bytes:.1%}"
        )
    console = Console()
    console.print(Text(printable(" ".join([f"{title(results)}, torch {results.torch}", *results.server_flags]))))
    console.print(table)
    console.print(
        f"Medians, for rank {RANK} on all linear layers, with each value moved by {LEARNING_RATE:g} before a sync. "
        "File saves the adapter to /dev/shm. Speed is against the row above. Memory is the most that the trainer "
        "held beyond its model, as a share of the model.",
        highlight=False,
    )
    print_stages(console, {row.key: row.report for row in results.rows})
