"""Runs a function in a child process that is killed at a deadline. A crash or a hang is a result."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

from crosscard.errors import UsageError

TIMEOUT_VARIABLE = "CROSSCARD_PROBE_TIMEOUT"
_DEFAULT_TIMEOUT = 20.0
_MAX_TIMEOUT = 3600.0
_OUTPUT_BYTES = 8192
_ANSWER_BYTES = 1 << 20


@dataclass(frozen=True)
class Job:
    function: str
    """`module:function`, below `crosscard`. Arguments and result travel as JSON."""
    env: Mapping[str, str]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    python: str = sys.executable


@dataclass(frozen=True)
class Outcome:
    status: Literal["ok", "error", "hang", "crash", "stopped"]
    """`stopped` is a child that was still running when a partner failed."""
    value: Any = None
    step: str = ""
    """The last thing that the child said it was about to do."""
    error: str = ""
    """The class of the exception, for `error`."""
    detail: str = ""
    output: str = ""
    """The end of what the child and its drivers printed."""


def probe_timeout(env: Mapping[str, str]) -> float:
    """Seconds that a driver gets to answer."""
    text = env.get(TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _MAX_TIMEOUT:
        raise UsageError(f"{TIMEOUT_VARIABLE} is {text!r}. Give seconds, above 0 and up to {_MAX_TIMEOUT:.0f}.")
    return seconds


def run_children(jobs: Sequence[Job], timeout: float, *, partners: bool = False) -> list[Outcome]:
    """Runs `jobs` side by side. `partners` wait for each other, so the first failure stops the rest."""
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        children = [_Child(job, stack) for job in jobs]
        outcomes: dict[int, Outcome] = {}
        while len(outcomes) < len(children):
            late = time.monotonic() > deadline
            failed = partners and any(outcome.status != "ok" for outcome in outcomes.values())
            for number, child in enumerate(children):
                if number not in outcomes and (child.process.poll() is not None or late or failed):
                    outcomes[number] = child.outcome("hang" if late else "stopped", timeout)
            time.sleep(0.005)
        return [outcomes[number] for number in range(len(children))]


class _Child:
    def __init__(self, job: Job, stack: contextlib.ExitStack) -> None:
        # Files, not pipes: a chatty driver cannot fill one, and a stray grandchild cannot hold one open.
        self._answers = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._output = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        script = str(Path(__file__).with_name("child_main.py"))
        try:
            self.process = subprocess.Popen(
                [job.python, script, str(self._answers.fileno()), job.function, json.dumps(dict(job.arguments))],
                env=job.env,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[self._answers.fileno()],
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(f"Cannot start {job.python!r}: {error.strerror}. Name a Python interpreter.") from error
        stack.callback(self._kill)

    def outcome(self, if_running: Literal["hang", "stopped"], timeout: float) -> Outcome:
        code = self.process.poll()
        said: dict[str, Any] = {}
        for line in _tail(self._answers, _ANSWER_BYTES).splitlines():
            with contextlib.suppress(ValueError, TypeError):  # The child may have died mid-line.
                said.update(json.loads(line))
        step, output = said.get("step", "start-up"), _tail(self._output, _OUTPUT_BYTES)
        if "value" in said:
            return Outcome("ok", said["value"], step, output=output)
        if "error" in said:
            return Outcome("error", None, step, said["error"], said["message"], output)
        if code is None:
            detail = f"no answer from {step} in {timeout:g} s" if if_running == "hang" else "its partner failed"
            return Outcome(if_running, step=step, detail=detail, output=output)
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
        return Outcome("crash", step=step, detail=f"died in {step} with {how}", output=output)

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        # A process stuck inside a kernel driver outlives SIGKILL. It must not take us with it.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(2)


def _tail(file: IO[bytes], limit: int) -> str:
    size = os.fstat(file.fileno()).st_size
    return os.pread(file.fileno(), limit, max(0, size - limit)).decode(errors="replace")
