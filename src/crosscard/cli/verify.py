"""`crosscard verify`"""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from crosscard.cli.server_options import (
    Base,
    Exclude,
    Json,
    Server,
    Source,
    Timeout,
    find,
    progress,
    require,
    server_at,
    wanted,
)
from crosscard.redaction import hide
from crosscard.text import printable

if TYPE_CHECKING:
    from crosscard.checkpoint.verify import Verdict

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
    from crosscard.checkpoint import verify as verifying
    from crosscard.checkpoint.adapter import load_adapter
    from crosscard.checkpoint.files import Checkpoint

    control, (path, is_adapter) = server_at(server, timeout), find(checkpoint, base)
    with progress() as track:
        if is_adapter:
            verdict = verifying.verify_adapter(load_adapter(path, base), wanted(exclude), control, track)
        else:
            chosen = Checkpoint(path, wanted(exclude))
            excluded = [name for name in Checkpoint(path, wanted(None)) if name not in chosen] if exclude else []
            verdict = verifying.verify(chosen, control, track, excluded)
    verdict.mismatch = verdict.mismatch and hide(verdict.mismatch)
    if as_json:
        facts = asdict(verdict)
        tensors = facts.pop("tensors")
        print(json.dumps({"equal": verdict.equal, "matching": len(tensors.pop("equal")), **tensors, **facts}, indent=2))
    else:
        print(printable("\n".join(_lines(verdict))))
    raise typer.Exit({True: 0, False: 1, None: 2}[verdict.equal])


def _lines(verdict: Verdict) -> list[str]:
    if verdict.mismatch:
        return [f"Not equal: the checkpoint is of another model. {verdict.mismatch}"]
    found = verdict.tensors
    word, count = (
        {True: "Equal", False: "Not equal", None: "Cannot tell"}[verdict.equal],
        sum(map(len, vars(found).values())) - len(found.unused),
    )
    lines = [f"{word}: {len(found.equal)} of {count} tensors match the live weights, bit for bit."]
    groups = {
        "differ": found.different,
        "have no place in the server (--exclude leaves them out)": found.absent,
        "are held quantised or repacked, and cannot be compared": found.unreadable,
        "of the server's parameters are not in what was compared": verdict.lacking,
        "are of no use to the server, which drops them as it loads": found.unused,
        "were excluded, and not compared": verdict.excluded,
    }
    for label, names in groups.items():
        if names:
            lines += [f"{len(names)} {label}:", *(f"  {name}" for name in names[:_SHOWN])]
            lines += [f"  and {len(names) - _SHOWN} more, which --json lists"] * (len(names) > _SHOWN)
    if verdict.left_alone:
        lines.append("The server holds an adapter over these weights, and the adapter was not compared. Verify that.")
    return lines
