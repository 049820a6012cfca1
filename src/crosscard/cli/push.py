"""`crosscard push`"""

from enum import Enum
from typing import Annotated

import typer

from crosscard.cli.server_options import (
    Base,
    Exclude,
    Server,
    Source,
    Timeout,
    find,
    progress,
    require,
    urls_in,
    wanted,
)
from crosscard.errors import CrosscardError
from crosscard.redaction import hide
from crosscard.text import printable


class Pause(str, Enum):
    """What becomes of running requests."""

    WAIT = "wait"
    KEEP = "keep"
    CONTINUE = "continue"
    ABORT = "abort"


def push(
    checkpoint: Source,
    server: Server = None,
    version: Annotated[int | None, typer.Option(help="Its number. By default, one more than the server's.")] = None,
    pause: Annotated[Pause, typer.Option(help="What becomes of running requests.")] = Pause.WAIT,
    exclude: Exclude = None,
    base: Base = None,
    ignore_config: Annotated[
        bool, typer.Option("--ignore-config", help="Go on though the settings or tokenizer differ from the server's.")
    ] = False,
    timeout: Timeout = 60,
) -> None:
    """Swap a running server to a checkpoint or an adapter."""
    require("push", "torch", "safetensors", "transformers")
    from rich.filesize import decimal

    from crosscard.checkpoint import push as pushing
    from crosscard.checkpoint.adapter import load_adapter
    from crosscard.checkpoint.files import Checkpoint

    urls, (path, is_adapter) = urls_in(server), find(checkpoint, base)
    options = {"url": urls, "pause": pause.value, "timeout": timeout}
    try:
        with progress() as track:
            if is_adapter:
                track("Sending", None, ())
                model = load_adapter(path, base)
                pushed = pushing.push_adapter(model, path, version, not ignore_config, exclude=exclude, **options)
            else:
                pushed = pushing.push(Checkpoint(path, wanted(exclude)), version, not ignore_config, track, **options)
    except CrosscardError as error:
        state = "The server stays paused until a push succeeds." if error.weights_touched else "Nothing was written."
        raise type(error)(f"{error} {state}") from error
    report, name, base_tensors = pushed
    paused = "" if report.pause_seconds is None else f", paused for {report.pause_seconds:.2f} s"
    print(printable(hide(f"{', '.join(urls)}: version {report.version} is {checkpoint}")))
    print(
        f"{decimal(report.wire_bytes)} in {report.seconds:.2f} s{paused}. The checksum covered the {report.verified}."
    )
    if base_tensors:
        print(f"The server's base differed from the adapter's, so {base_tensors:,} of its tensors went too.")
    if name:
        print(printable(f'To generate from the adapter, ask for the model "{name}".'))
