"""`crosscard bench`"""

import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from crosscard.errors import UsageError


def bench(
    size: Annotated[
        float | None,
        typer.Option(
            min=0.001, max=1000, help="GB of bf16 weights. [default: 3.09 on cards, else 0.3; 0.004 for --grpo]"
        ),
    ] = None,
    device: Annotated[str, typer.Option(help="auto, xpu, cuda or cpu.")] = "auto",
    only: Annotated[str, typer.Option(help="Keys of the rows to run, such as gloo,dense,auto-1.")] = "",
    receivers: Annotated[int, typer.Option(min=1, max=64, help="Receiving processes.")] = 1,
    repeats: Annotated[int, typer.Option(min=1, help="Timed syncs, or steps, for each row.")] = 5,
    timeout: Annotated[float, typer.Option(min=1, max=86400, help="Seconds that any one wait may take.")] = 120,
    chart: Annotated[Path | None, typer.Option(help="Also draw a chart, to a .png or .svg file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    vllm: Annotated[bool, typer.Option("--vllm", help="Time the whole sync, through a real vLLM server.")] = False,
    grpo: Annotated[bool, typer.Option("--grpo", help="Time steps of TRL's GRPO, in turn and overlapped.")] = False,
    server_flags: Annotated[str, typer.Option(help="With --vllm or --grpo, more flags for `vllm serve`.")] = "",
    lora: Annotated[
        bool,
        typer.Option("--lora", help="With --vllm, sync a PEFT model: its adapter, or merged. With --grpo, train one."),
    ] = False,
) -> None:
    """Time each sync path on this host, beside its baselines."""
    import msgspec

    from crosscard.bench import show
    from crosscard.bench.rows import SuiteName, Task
    from crosscard.bench.runner import Bench, find_cards
    from crosscard.bench.suites import SUITES

    for module in ["torch", *(["matplotlib"] if chart else [])]:
        if find_spec(module) is None:
            raise UsageError(f"This needs {module}. Install crosscard's `bench` extra.")
    if chart and not (chart.suffix in (".png", ".svg") and chart.parent.is_dir()):
        raise UsageError(f"--chart is {str(chart)!r}. Name a .png or .svg file in a folder that exists.")
    if vllm and grpo:
        raise UsageError("--vllm and --grpo are two benchmarks. Run one at a time.")
    server = "--vllm" if vllm else "--grpo" if grpo else None
    flags = _server_flags(server_flags, server, receivers)
    if lora and not server:
        raise UsageError("--lora needs a server. Add --vllm or --grpo.")
    if grpo and find_spec("trl") is None:
        raise UsageError("--grpo needs TRL in this environment. Run `pip install trl`.")
    if lora and find_spec("peft") is None:
        raise UsageError("--lora needs PEFT in this environment. Run `pip install peft`.")
    inventory = find_cards(device)
    kind = inventory.device if inventory else "cpu"
    nbytes = 1e9 * (size or (3.09 if inventory else 0.004 if grpo else 0.3))
    suite: SuiteName = "grpo" if grpo else "lora" if lora else "vllm" if vllm else "transport"
    task = Task(suite, kind, nbytes, repeats, timeout, receivers, lora=lora)
    rows = SUITES[suite].rows(task, bool(inventory and len(inventory.together) > receivers))
    keys = only.replace(",", " ").split()
    if unknown := set(keys) - {row.key for row in rows}:
        raise UsageError(f"--only names {sorted(unknown)}. This host has {', '.join(row.key for row in rows)}.")
    task = msgspec.structs.replace(task, rows=[row for row in rows if row.key in keys or not keys])
    results = Bench(task, inventory, flags).run(lambda text: print(text, file=sys.stderr, flush=True))
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(results).decode()))
    else:
        show.print_table(results)
    if chart:
        show.draw_chart(results, chart)


def _server_flags(typed: str, server: str | None, receivers: int) -> list[str]:
    """`server` is the option that starts one."""
    if typed and not server:
        raise UsageError(f"--server-flags is {typed!r}, but no server starts. Add --vllm or --grpo, or drop the flags.")
    if server and receivers > 1:
        raise UsageError(f"--receivers is {receivers}, but {server} starts one server. Drop one of them.")
    if server and find_spec("vllm") is None:
        raise UsageError(f"{server} needs vLLM in this environment. Run it where the server runs.")
    try:
        return shlex.split(typed)
    except ValueError as error:
        raise UsageError(f"--server-flags is {typed!r} ({error}). Quote it as for a shell.") from None
