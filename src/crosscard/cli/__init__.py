"""The `crosscard` command. Each command's module imports its work inside the command, to keep `--help` quick."""

import sys
import traceback

import typer

from crosscard.cli import bench, demo, devices, doctor, explain, push, run, status, verify
from crosscard.cli.command import Command
from crosscard.errors import CrosscardError, UsageError, tag
from crosscard.redaction import hide
from crosscard.text import printable

app = typer.Typer(
    help="Run an RL trainer and a vLLM server on different cards, and keep their weights equal.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
_FOR_A_SERVER = (push.push, status.status, verify.verify)
for command in (run.run, *_FOR_A_SERVER, demo.demo, bench.bench, devices.devices, doctor.doctor, explain.explain):
    app.command(cls=run.RunCommand if command is run.run else Command)(command)


def main() -> None:
    sys.excepthook = lambda *error: sys.stderr.write(hide("".join(traceback.format_exception(*error))))
    try:
        app(prog_name="crosscard")
    except CrosscardError as error:
        # Advice on usage often ends in a command to copy.
        print(f"crosscard: {printable(str(error).removesuffix(tag(UsageError.finding)))}", file=sys.stderr)
        sys.exit(2)
