"""`crosscard doctor`"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from crosscard.cli.devices import print_cards
from crosscard.cli.output import print_findings
from crosscard.errors import UsageError
from crosscard.redaction import Secrets
from crosscard.text import printable

if TYPE_CHECKING:
    from crosscard.doctor.results import Examination


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE.md", help="Also write a bug report to post.")] = None,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="Probe this interpreter or environment instead of our own.")
    ] = None,
    compare: Annotated[
        tuple[Path, Path] | None, typer.Option(metavar="A.json B.json", help="Show what differs between two results.")
    ] = None,
) -> None:
    """Test the cards, name what is wrong, and print a command that works."""
    if compare:
        if report or python:
            raise UsageError("--compare reads saved results and probes nothing. Drop --report and --python.")
        raise typer.Exit(_compare(*compare, as_json))
    import msgspec

    from crosscard.doctor.examine import examine
    from crosscard.doctor.report import write_markdown

    if report and (report.is_dir() or not os.access(report if report.exists() else report.parent, os.W_OK)):
        raise UsageError(f"Cannot write the report to {report}. Name a file in a folder that you can write to.")
    python = os.path.expanduser(python or sys.executable)
    if os.path.isdir(python):
        python = os.path.join(python, "bin", "python")
    examination = examine(dict(os.environ), python, lambda text: print(f"crosscard: {text}", file=sys.stderr))
    hidden = Secrets.of((), os.environ).hide_in(msgspec.to_builtins(examination))
    examination = msgspec.convert(hidden, type(examination))
    if as_json:
        _print_json(examination)
    else:
        _print_text(examination)
    if report:
        try:
            report.write_text(write_markdown(examination, os.environ), encoding="utf-8")
        except OSError as error:
            raise UsageError(f"Cannot write the report to {report}: {error.strerror}. Name another file.") from error
        print(f"crosscard: wrote {printable(str(report))}", file=sys.stderr)
    raise typer.Exit(1 if examination.findings else 0)


def _print_text(examination: Examination) -> None:
    if examination.cards:
        print_cards(examination.cards)
    lines = ["", *(f"{name:<28}{version}" for name, version in examination.versions.items()), ""]
    for probe in examination.probes:
        if not probe.setting:  # The findings list the remedies.
            lines.append(f"{probe.status:<7}{probe.title if probe.failed or not probe.detail else probe}")
    lines += [f"note   {note}" for note in examination.notes]
    print("\n".join(map(_line, lines)), end="\n\n", flush=True)
    print_findings(examination.findings)
    if not examination.findings:
        print("No findings.")
    if examination.command:
        print(f"This uses only what works here:\n  {examination.command}")


def _compare(first: Path, second: Path, as_json: bool) -> int:
    from crosscard.doctor.compare import compare, load

    differences = compare(load(first), load(second))
    if as_json:
        _print_json({"differences": differences})
    elif differences:
        print(_line(f"{first} -> {second}"))
        for item in differences:
            a, b = ("(none)" if value is None else value or "(empty)" for value in (item.a, item.b))
            print(_line(f"{item.section:<9}{item.name}: {a} -> {b}"))
    else:
        print("No differences.")
    return 1 if differences else 0


def _line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _print_json(value: object) -> None:
    import json

    import msgspec

    # The standard encoder escapes everything beyond ASCII, so a driver's text cannot act on a terminal here either.
    print(json.dumps(msgspec.to_builtins(value), indent=2))
