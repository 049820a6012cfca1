import json
import os
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from crosscard.cli.output import print_findings, print_unexplained
from crosscard.errors import UsageError
from crosscard.redaction import Secrets
from crosscard.text import printable


def explain(
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="A log of up to 4 GiB. With none, or -, standard input.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    more: Annotated[list[str] | None, typer.Argument(metavar="[FILE]...", help="Other logs of the same run.")] = None,
) -> None:
    """Read the logs of a run and name the cause of its failure, root cause first."""
    import msgspec

    from crosscard.explain import explain_logs

    if file is None and sys.stdin.isatty():
        raise UsageError("No log was given. Name one or more files, or pipe one in: dmesg | crosscard explain")
    explanation = explain_logs({path: _read(path) for path in ["-" if file is None else file, *(more or ())]})
    if as_json:
        # json escapes all but printable ASCII, so the log cannot act on a terminal from here either.
        print(json.dumps(Secrets.of(sys.argv, os.environ).hide_in(msgspec.to_builtins(explanation)), indent=2))
    elif explanation.findings:
        print_findings(explanation.findings)
    elif explanation.unexplained:
        print_unexplained(explanation.unexplained, sys.stdout)
    else:
        print("No known failure in this log. `crosscard doctor` tests the host itself.")


def _read(path: str) -> Iterator[str]:
    from crosscard.explain.source import read_log

    empty = True
    for piece in read_log(path):
        empty = empty and not piece.strip("\0 \r\n")
        yield piece
    if empty:
        name = "the log" if path == "-" else printable(path)
        print(f"crosscard: {name} is empty. Errors go to standard error, so capture them with 2>&1.", file=sys.stderr)
