"""How commands show findings."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, TextIO

from crosscard.redaction import hide
from crosscard.text import printable

if TYPE_CHECKING:
    from crosscard.explain import Unexplained
    from crosscard.explain.findings import Finding


def print_findings(findings: Iterable[Finding], stderr: bool = False, colour: bool = True) -> None:
    """Print each finding, and nothing when there is none."""
    from rich.console import Console
    from rich.text import Text

    # Text objects are never read as markup. Soft wrapping keeps commands and evidence whole, for copying and grep.
    console = Console(stderr=stderr, soft_wrap=True, color_system="auto" if colour else None)
    for found in findings:
        console.print(Text.assemble((found.id, "bold red"), ": ", printable(found.cause)))
        for evidence in found.evidence:
            shown = printable(hide(evidence)).encode(console.encoding, "backslashreplace").decode(console.encoding)
            for line in shown.splitlines():
                console.print(Text(f"  | {line}", style="dim"))
        console.print(Text.assemble(("  Remedy: ", "bold"), printable(found.remedy)), end="\n\n")


def print_unexplained(failure: Unexplained, file: TextIO) -> None:
    error = printable(hide(failure.error)).encode(file.encoding, "backslashreplace").decode(file.encoding)
    print(f"No known failure in this log, but there is an error.\n  Layer: {failure.layer}\n  | {error}", file=file)
    print(f"  Next: {failure.probe}", file=file)
