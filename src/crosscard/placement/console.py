"""Shows the roles' output, a line at a time, under each role's name."""

import io
import os
import re
import select
import shutil
import threading
from collections import deque
from contextlib import suppress
from typing import IO

from crosscard.text import printable

LINE_LIMIT = 1 << 16
"""Longer lines are shown in pieces, so that output with no newline cannot fill memory."""

# vLLM prints several hundred lines of tracebacks after the cause of a failure.
_TAIL_LINES = 2000
_TAIL_WIDTH = 2000
_COLOUR_OR_CURSOR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_SAY_SECONDS = 1.0
_CLEAR_LINE = "\r\x1b[K"


class Console:
    """Role output goes to stdout, and crosscard's own lines to stderr."""

    def __init__(self) -> None:
        self._terminal = os.isatty(1)
        self._lock = threading.Lock()
        self._bar_drawn = False

    def say(self, message: str) -> None:
        # A reader that has stalled must not hold up the thread that stops the roles: no lock, and no long wait.
        if not select.select([], [2], [], _SAY_SECONDS)[1]:
            return
        start = _CLEAR_LINE if self._bar_drawn and os.isatty(2) else ""
        _write(2, f"{start}crosscard: {printable(message)}\n")

    def show(self, role: str, text: str, progress: bool) -> None:
        line = f"[{role}] {printable(text)}"
        with self._lock:
            start = _CLEAR_LINE if self._bar_drawn else ""
            self._bar_drawn = progress and self._terminal
            _write(1, start + (line[: shutil.get_terminal_size().columns - 1] if self._bar_drawn else line + "\n"))


def _write(descriptor: int, text: str) -> None:
    data = text.encode()
    # Losing the reader of our output is no reason to end days of training.
    with suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]


class Relay(threading.Thread):
    """Copies one role's output to the console, and keeps its last lines."""

    def __init__(self, role: str, pipe: IO[bytes], console: Console) -> None:
        super().__init__(name=role, daemon=True)
        self._lines = io.TextIOWrapper(pipe, encoding="utf-8", errors="replace", newline="")
        self._console = console
        self.tail: deque[str] = deque(maxlen=_TAIL_LINES)

    def run(self) -> None:
        with self._lines:
            while line := self._lines.readline(LINE_LIMIT):
                text = _COLOUR_OR_CURSOR.sub("", line).rstrip("\r\n")
                progress = line.endswith("\r")
                if text or not progress:
                    self.tail.append(text[:_TAIL_WIDTH])
                    self._console.show(self.name, text, progress)
