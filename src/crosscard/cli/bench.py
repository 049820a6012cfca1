"""`crosscard bench`"""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from crosscard.errors import UsageError


def bench(
    size: Annotated[
        float | None, typer.Option(min=0.001, max=1000, help="GB of bf16 weights. [default: 3.09 on cards, else 0.3]")
    ] = None,
    device: Annotated[str, typer.Option(help="auto, xpu, cuda or cpu.")] = "auto",
    only: Annotated[str, typer.Option(help="Keys of the rows to run, such as gloo,dense,auto-1.")] = "",
    receivers: Annotated[int, typer.Option(min=1, max=64, help="Receiving processes.")] = 1,
    repeats: Annotated[int, typer.Option(min=1, help="Timed syncs for each row.")] = 5,
    timeout: Annotated[float, typer.Option(min=1, max=86400, help="Seconds that any one wait may take.")] = 120,
    chart: Annotated[Path | None, typer.Option(help="Also draw a chart, to a .png or .svg file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time each sync path on this host, beside its baselines."""
    import msgspec

    from crosscard.bench import show
    from crosscard.bench.rows import Row, rows_for
    from crosscard.bench.runner import Bench, find_cards

    for module in ["torch", *(["matplotlib"] if chart else [])]:
        if find_spec(module) is None:
            raise UsageError(f"This needs {module}. Install crosscard's `bench` extra.")
    if chart and not (chart.suffix in (".png", ".svg") and chart.parent.is_dir()):
        raise UsageError(f"--chart is {str(chart)!r}. Name a .png or .svg file in a folder that exists.")
    inventory = find_cards(device)
    rows = rows_for(inventory.device if inventory else "cpu", bool(inventory and len(inventory.together) > receivers))
    keys = only.replace(",", " ").split()
    if unknown := set(keys) - {row.key for row in rows}:
        raise UsageError(f"--only names {sorted(unknown)}. This host has {', '.join(row.key for row in rows)}.")
    rows = [row for row in rows if row.key in keys or not keys]

    def starting(row: Row) -> None:
        print(f"[{rows.index(row) + 1}/{len(rows)}] {row.label}", file=sys.stderr, flush=True)

    nbytes = 1e9 * (size or (3.09 if inventory else 0.3))
    results = Bench(inventory, nbytes, receivers, repeats, timeout).run(rows, starting)
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(results).decode()))
    else:
        show.print_table(results)
    if chart:
        show.draw_chart(results, chart)
