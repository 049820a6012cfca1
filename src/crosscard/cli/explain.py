import json
import sys
from itertools import chain
from typing import Annotated

import typer

from crosscard.cli.output import print_findings


def explain(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A log of up to 4 GiB, or - for standard input.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Read a log and name the cause of its failure, root cause first."""
    import msgspec

    from crosscard.doctor.explain import explain_lines
    from crosscard.doctor.explain.source import read_log

    pieces = read_log(file)
    first = next(pieces, "")
    if not first:
        print("crosscard: the log is empty. Errors go to standard error, so capture them with 2>&1.", file=sys.stderr)
    findings = explain_lines(chain([first], pieces))
    if as_json:
        # json escapes all but printable ASCII, so the log cannot act on a terminal from here either.
        print(json.dumps({"findings": msgspec.to_builtins(findings)}, indent=2))
    elif findings:
        print_findings(findings)
    else:
        print("No known failure in this log. `crosscard doctor` tests the host itself.")
