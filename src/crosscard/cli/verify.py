"""`crosscard verify`"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

import typer

from crosscard.cli.server_options import (
    Base,
    Exclude,
    Json,
    Server,
    Source,
    Timeout,
    control_of,
    progress,
    require,
    wanted,
)
from crosscard.errors import MismatchError, UsageError
from crosscard.text import printable

if TYPE_CHECKING:
    from crosscard.checkpoint.verify import Comparison

_SHOWN = 20


def verify(
    checkpoint: Source,
    server: Server = None,
    exclude: Exclude = None,
    base: Base = None,
    as_json: Json = False,
    timeout: Timeout = 300,
) -> None:
    """Say whether a server's live weights equal a checkpoint. Writes nothing.

    Exits with 0 if they are equal, 1 if not, and 2 if that could not be told.
    """
    require("verify", "torch", "safetensors", "huggingface_hub")
    from crosscard.checkpoint.files import Checkpoint
    from crosscard.checkpoint.locate import is_adapter, locate
    from crosscard.checkpoint.verify import Comparison, compare

    control, path = control_of(server, timeout), locate(checkpoint)
    if is_adapter(path):
        raise UsageError("adapter")
    files = Checkpoint(path, wanted(exclude))
    control.inspect()
    found, mismatch, unheard = Comparison(), None, 0
    try:
        workers = control.read_back(files.manifest)
    except MismatchError as error:
        mismatch = str(error)
    else:
        unheard = control.workers - len(workers)
        with progress() as track:
            readings = (reading for worker in workers for reading in worker.readings)
            found = compare(track("Comparing", files.nbytes, files.stream()), readings)
    differs = bool(mismatch or found.different or (found.absent and not unheard))
    equal = False if differs else None if found.unreadable or unheard else True
    if as_json:
        lists = {"different": found.different, "absent": found.absent, "unreadable": found.unreadable}
        print(json.dumps({"equal": equal, "matching": len(found.equal), **lists, "mismatch": mismatch}, indent=2))
    else:
        print(printable("\n".join(_lines(equal, found, mismatch, unheard))))
    raise typer.Exit({True: 0, False: 1, None: 2}[equal])


def _lines(equal: bool | None, found: Comparison, mismatch: str | None, unheard: int) -> list[str]:
    if mismatch:
        return [f"Not equal: the checkpoint is of another model. {mismatch}"]
    count = sum(map(len, vars(found).values()))
    verdict = {True: "Equal", False: "Not equal", None: "Cannot tell"}[equal]
    lines = [f"{verdict}: {len(found.equal)} of {count} tensors match the live weights, bit for bit."]
    groups = {
        "differ": found.different,
        "have no place in the server (--exclude leaves them out)": found.absent,
        "are held quantised or repacked, and cannot be compared": found.unreadable,
    }
    for label, names in groups.items():
        if names:
            lines += [f"{len(names)} {label}:", *(f"  {name}" for name in names[:_SHOWN])]
            lines += [f"  and {len(names) - _SHOWN} more, which --json lists"] * (len(names) > _SHOWN)
    if unheard:
        lines.append(f"{unheard} worker(s) were not compared: vLLM answers for its first data-parallel engine alone.")
    return lines
