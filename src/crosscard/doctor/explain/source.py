"""Reads a log from a file or a pipe, in bounded pieces."""

import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext

from crosscard.doctor.explain.passages import BLOCK
from crosscard.errors import UsageError

MAX_LOG_BYTES = 4 << 30
_PACKED = {b"\x1f\x8b": "zcat", b"\x28\xb5\x2f\xfd": "zstdcat", b"\xfd7zXZ": "xzcat", b"PK\x03\x04": "unzip -p"}


def read_log(path: str) -> Iterator[str]:
    """The text of the log at `path`, or of standard input for `-`, many lines at a time."""
    name = "standard input" if path == "-" else path
    too_long = UsageError(
        f"{name} is longer than the limit of {MAX_LOG_BYTES >> 30} GiB. "
        "Explain its end: tail -c 1G FILE | crosscard explain -"
    )
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            if path != "-" and os.fstat(file.fileno()).st_size > MAX_LOG_BYTES:
                raise too_long
            size = 0
            while piece := file.read(BLOCK) + file.readline(BLOCK):
                if size == 0:
                    _refuse_packed(name, piece)
                size += len(piece)
                if size > MAX_LOG_BYTES:
                    raise too_long
                yield piece.decode("utf-8-sig", "replace")
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}. Name a log file, or - for standard input.") from error


def _refuse_packed(name: str, start: bytes) -> None:
    """A compressed log would otherwise pass as one with nothing wrong in it."""
    for magic, unpack in _PACKED.items():
        if start.startswith(magic):
            raise UsageError(f"{name} is compressed. Unpack it on the way in: {unpack} FILE | crosscard explain -")
