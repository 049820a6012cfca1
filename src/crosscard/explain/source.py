"""Reads a log from a file or a pipe, in bounded pieces."""

import os
import sys
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import nullcontext

from crosscard.errors import UsageError
from crosscard.explain.passages import BLOCK

MAX_LOG_BYTES = 4 << 30
_PACKED = {
    b"\x1f\x8b": "zcat",
    b"\x28\xb5\x2f\xfd": "zstdcat",
    b"\xfd7zXZ": "xzcat",
    b"BZh": "bzcat",
    b"\x04\x22\x4d\x18": "lz4cat",
    b"PK\x03\x04": "unzip -p",
}
_DOCUMENTS = (b"%PDF-", b"\x89PNG", b"\xff\xd8\xff", b"LPKSHHRH")
# The control characters that neither terminals nor log rotation leave in text.
_BINARY = bytes([*range(1, 7), *range(16, 27), *range(28, 32)])


def read_log(path: str) -> Iterator[str]:
    """The text of the log at `path`, or of standard input for `-`, many lines at a time."""
    name = "standard input" if path == "-" else path
    too_long = UsageError(
        f"{name} is longer than the limit of {MAX_LOG_BYTES >> 30} GiB. "
        "Explain its end: tail -c 1G FILE | crosscard explain"
    )
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            if path != "-" and os.fstat(file.fileno()).st_size > MAX_LOG_BYTES:
                raise too_long
            size = 0
            while piece := file.read(BLOCK) + file.readline(BLOCK):
                if size == 0:
                    _refuse_binary(name, piece)
                size += len(piece)
                if size > MAX_LOG_BYTES:
                    raise too_long
                yield piece.decode("utf-8-sig", "replace")
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}. Name a log file, or - for standard input.") from error


def _refuse_binary(name: str, start: bytes) -> None:
    """A file that is not text would otherwise pass as a log with nothing wrong in it."""
    for magic, unpack in _PACKED.items():
        if start.startswith(magic):
            raise UsageError(f"{name} is compressed. Unpack it on the way in: {unpack} FILE | crosscard explain")
    odd = len(start) - len(start.translate(None, _BINARY))
    # In UTF-16, half of a box-drawing character is such a byte.
    is_binary = odd > 3 + (len(start) - start.count(0)) // 100 and not start.startswith((BOM_UTF16_LE, BOM_UTF16_BE))
    if is_binary or start.startswith(_DOCUMENTS):
        raise UsageError(f"{name} is not text: it starts with {start[:12]!r}. Name a log file, or pipe its text in.")
