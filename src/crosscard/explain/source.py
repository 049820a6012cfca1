"""Reads a log from a file or a pipe, in bounded pieces."""

import os
import re
from collections.abc import Iterator

from crosscard.errors import UsageError
from crosscard.explain.passages import BLOCK

MAX_LOG_BYTES = 4 << 30
# What did not decode, and the control characters that neither terminals nor log rotation leave in text.
_NOT_TEXT = re.compile("[\x01-\x06\x10-\x1a\x1c-\x1f\ufffd]")


def read_log(path: str) -> Iterator[str]:
    """The text of the log at `path`, or of standard input for `-`, many lines at a time."""
    name = "standard input" if path == "-" else path
    try:
        with open(0 if path == "-" else path, encoding="utf-8-sig", errors="replace", closefd=path != "-") as file:
            size, read = os.fstat(file.fileno()).st_size, 0
            while piece := file.read(BLOCK) + file.readline(BLOCK):
                # It would otherwise pass as a log with nothing wrong in it.
                if not read and len(_NOT_TEXT.findall(piece)) > len(piece) / 4:
                    raise UsageError(
                        f"{name} is not UTF-8 text. If it is compressed, unpack it: zcat FILE | crosscard explain"
                    )
                read += len(piece)
                if max(size, read) > MAX_LOG_BYTES:
                    raise UsageError(
                        f"{name} is longer than the limit of {MAX_LOG_BYTES >> 30} GiB. "
                        "Explain its end: tail -c 1G FILE | crosscard explain"
                    )
                yield piece
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}. Name a log file, or - for standard input.") from error
