"""Shows the roles' output, a line at a time, under each role's name."""

import io
import os
import select
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any

import msgspec
from rich.ansi import re_ansi

from crosscard.placement.request import TRAINER
from crosscard.placement.server_log import is_routine
from crosscard.redaction import Secrets
from crosscard.text import printable

LINE_LIMIT = 1 << 16
"""Longer lines are shown in pieces, so that output with no newline cannot fill memory."""

# vLLM prints several hundred lines of tracebacks after the cause of a failure.
_TAIL_LINES = 2000
_TAIL_WIDTH = 2000
_CLEAR_LINE = "\r\x1b[K"


class View(msgspec.Struct, frozen=True):
    """`quiet` hides the servers' output. `log` is a file that gets every line. `secrets` reach neither.

    `explain` says what a failed role's last lines mean.
    """

    quiet: bool = False
    log: IO[bytes] | None = None
    secrets: Secrets = msgspec.field(default_factory=Secrets)
    explain: Callable[[Sequence[str]], str] | None = None


class Stream(io.FileIO):
    """An inherited descriptor. Whoever shares it may have made it non-blocking, so a write waits for room itself.

    Losing the reader of our output is no reason to end days of training: what it does not take in `seconds` is dropped.
    """

    def __init__(self, descriptor: int, seconds: float | None = None) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._seconds = seconds
        self.written_at = 0.0

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        with suppress(OSError):
            while rest and select.select([], [self], [], self._seconds)[1]:
                # A pipe with room takes this much without blocking.
                rest = rest[super().write(rest[: select.PIPE_BUF]) or 0 :]
                self.written_at = time.monotonic()
        return len(data)


class Console:
    """Role output goes to stdout, and crosscard's own lines to stderr."""

    def __init__(self, view: View | None = None) -> None:
        view = view or View()
        self._quiet, self._log = view.quiet, view.log
        self.secrets, self._explain = view.secrets, view.explain
        self._terminal = os.isatty(1)
        self._lock = threading.Lock()
        self._bar_drawn = False
        self.out = Stream(1)

    def say(self, message: str, seconds: float = 1.0) -> None:
        self._tell(f"crosscard: {message}\n", seconds)

    def explain(self, lines: Sequence[str], seconds: float) -> None:
        if self._explain and lines:
            self._tell(self._explain(lines), seconds)

    def _tell(self, text: str, seconds: float) -> None:
        # A reader that has stalled must not hold up the thread that stops the roles: no lock, and no long wait.
        line = printable(self.secrets.hide(text))
        self.record(line)
        start = _CLEAR_LINE if self._bar_drawn and os.isatty(2) else ""
        with Stream(2, seconds) as errors:
            errors.write(f"{start}{line}".encode())

    def show(self, role: str, text: str, progress: bool) -> None:
        if self._quiet and role != TRAINER:
            return
        line = _named(role, text)
        with self._lock:
            start = _CLEAR_LINE if self._bar_drawn else ""
            self._bar_drawn = progress and self._terminal
            line = line[: shutil.get_terminal_size().columns - 1] if self._bar_drawn else line + "\n"
            self.out.write(f"{start}{line}".encode())

    def record(self, line: str) -> None:
        if (log := self._log) is None:
            return
        try:
            log.write(line.encode())
        except OSError as error:
            self._log, self._quiet = None, False
            self.say(f"cannot write to {log.name} ({error.strerror}), so the rest of the output is shown here")


def _named(role: str, text: str) -> str:
    return f"[{role}] {printable(text)}"


class Relay(threading.Thread):
    """Copies one role's output to the console, and keeps its last lines."""

    def __init__(self, role: str, pipe: IO[bytes], console: Console) -> None:
        super().__init__(name=role, daemon=True)
        self._lines = io.TextIOWrapper(pipe, encoding="utf-8", errors="replace", newline="")
        self._console = console
        self.tail: deque[str] = deque(maxlen=_TAIL_LINES)

    def run(self) -> None:
        secrets, held = self._console.secrets, ""
        with self._lines:
            while line := held + (piece := self._lines.readline(LINE_LIMIT)):
                text, held = secrets.hide(re_ansi.sub("", line).rstrip("\r\n")), ""
                if len(piece) == LINE_LIMIT and piece[-1] not in "\r\n":
                    text, held = secrets.cut(text)
                progress = line.endswith("\r")
                if progress and not text:
                    continue
                self._console.record(f"{_named(self.name, text)}\n")
                if self.name == TRAINER or not is_routine(text):
                    self.tail.append(text[:_TAIL_WIDTH])
                    self._console.show(self.name, text, progress)
