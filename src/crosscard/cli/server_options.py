"""What the commands for a running server share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import typer

from crosscard.errors import UsageError

if TYPE_CHECKING:
    from pathlib import Path

    from crosscard.checkpoint.push import Tensors, Track
    from crosscard.integrations.vllm.server import VLLMServer

Source = Annotated[
    str, typer.Argument(metavar="CHECKPOINT", help="A folder, file or model name, of a model or a PEFT adapter.")
]
Server = Annotated[
    str | None,
    typer.Option(
        metavar="URL", help="The vLLM server. Its key comes from VLLM_API_KEY.", envvar="CROSSCARD_SERVER_URL"
    ),
]
Exclude = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Leave out the tensors that match. May be repeated.")
]
Base = Annotated[
    str | None, typer.Option(metavar="CHECKPOINT", help="An adapter's base model, if not the one that it names.")
]
Timeout = Annotated[float, typer.Option(min=0.01, max=86_400, help="Seconds to wait for each answer.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_NEVER_LOADED = ("*.rotary_emb.inv_freq", "*.attn.bias", "*.attn.masked_bias")
"""Older checkpoints store these constants, and servers make their own."""


def require(command: str, *packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise UsageError(
            f"{command} needs {' and '.join(missing)}. Run it in the server's or the trainer's environment."
        )


def urls_in(server: str | None) -> list[str]:
    from crosscard.trainer.addresses import server_urls

    if urls := server_urls(server or ""):
        return urls
    raise UsageError("No server is named. Give --server URL, or set CROSSCARD_SERVER_URL.")


def server_at(server: str | None, timeout: float) -> VLLMServer:
    from crosscard.integrations.vllm.server import VLLMServer
    from crosscard.trainer.keys import api_key

    url, *others = urls_in(server)
    if others:
        raise UsageError(f"{1 + len(others)} servers are named. Ask one at a time, as with --server {url}.")
    return VLLMServer(url, timeout, api_key(None, "VLLM_API_KEY"))


def find(checkpoint: str, base: str | None) -> tuple[Path, bool]:
    """Where `checkpoint` is, and whether it is an adapter."""
    from crosscard.checkpoint.locate import is_adapter, locate

    if adapter := is_adapter(path := locate(checkpoint), bool(base)):
        require("An adapter", "peft")
    elif base:
        raise UsageError(f"--base is for an adapter, and {path} is not one. Leave it out.")
    return path, adapter


def wanted(exclude: list[str] | None) -> Callable[[str], bool]:
    patterns = (*_NEVER_LOADED, *(exclude or ()))
    return lambda name: not any(fnmatchcase(name, pattern) for pattern in patterns)


@contextmanager
def progress() -> Iterator[Track]:
    """Bars on standard error, if that is a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TaskID, TransferSpeedColumn

    console = Console(stderr=True)
    columns = "{task.description:<9}", BarColumn(), DownloadColumn(), TransferSpeedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:

        def passing(task: TaskID, tensors: Tensors) -> Tensors:
            for name, tensor in tensors:
                yield name, tensor
                bars.advance(task, tensor.nbytes)

        yield lambda doing, size, tensors: passing(bars.add_task(doing, total=size), tensors)
