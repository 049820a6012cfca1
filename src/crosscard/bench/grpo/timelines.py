"""What each role was doing when, in turn and overlapped: as text, and as a chart."""

from collections.abc import Iterator
from typing import Any

from crosscard.bench.rows import Result, Results, Step

_LANES = {"server": ("generating", "syncing"), "trainer": ("training", "syncing")}
_MARKS = {"generating": "G", "training": "T", "syncing": "|"}
_COLOURS = {"generating": "#e08a1e", "training": "#0b6bcb", "syncing": "#111111"}
_WIDTH, _STEPS = 64, 5


def as_text(results: Results) -> Iterator[str]:
    rows, seconds = _chosen(results)
    for row, step in rows:
        yield f"\n{row.label}"
        for lane, kinds in _LANES.items():
            cells = ["."] * _WIDTH
            for kind in kinds:
                for start, end in step.spans[kind]:
                    first, last = (round(each / seconds * _WIDTH) for each in (start, end))
                    for cell in range(first, min(_WIDTH, max(last, first + (kind == "syncing")))):
                        cells[cell] = _MARKS[kind]
            yield f"  {lane:8}{''.join(cells)}"
    if rows:
        yield f"\n{seconds:.1f} s of each. G is generating, T training, | a sync and . waiting."


def as_figure(results: Results) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    rows, seconds = _chosen(results)
    figure = Figure(figsize=(9, 1.2 + 1.1 * len(rows)), layout="constrained")
    for number, (row, step) in enumerate(rows, start=1):
        axes = figure.add_subplot(len(rows), 1, number, xlim=(0, seconds), ylim=(1.5, -0.5))
        for place, kinds in enumerate(_LANES.values()):
            for kind in kinds:
                bars = [(start, end - start) for start, end in step.spans[kind]]
                axes.broken_barh(bars, (place - 0.4, 0.8), color=_COLOURS[kind], linewidth=0)
        axes.set_yticks([0, 1], [f"Server, {step.server_busy:.0%} busy", f"Trainer, {step.trainer_busy:.0%} busy"])
        axes.set_title(f"{row.label}: {row.seconds:.2f} s a step", loc="left", fontsize="medium")
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.set_xlabel("Seconds" if number == len(rows) else "")
    handles = [Patch(color=colour, label=kind) for kind, colour in _COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure


def _chosen(results: Results) -> tuple[list[tuple[Result, Step]], float]:
    """The first two rows, which unless --only says otherwise are those at 1:1, and a time that both cover."""
    rows = [(row, row.step) for row in results.rows if row.step][:2]
    return rows, min((sum(row.samples[:_STEPS]) for row, _ in rows), default=0.0)
