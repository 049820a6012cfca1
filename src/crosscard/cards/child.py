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
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from crosscard.errors import UsageError

TIMEOUT_VARIABLE = "CROSSCARD_PROBE_TIMEOUT"
_DEFAULT_TIMEOUT = 20.0
_MAX_TIMEOUT = 3600.0
_START_SECONDS = 20.0
_OUTPUT_BYTES = 8192
_LAST_CHARACTERS = 300
_ANSWER_BYTES = 1 << 20


@dataclass(frozen=True)
class Job:
    """A function to call in a child process."""

    function: str
    """`module:function`, below `crosscard`. Arguments and result travel as JSON."""
    env: Mapping[str, str]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    python: str = sys.executable


@dataclass(frozen=True)
class Outcome:
    """How a job ended."""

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
    """Runs `jobs` side by side, allowing `timeout` for each step they announce.

    `partners` wait for each other, so the first failure stops the rest.
    """
    with contextlib.ExitStack() as stack:
        children = [_Child(job, timeout, stack) for job in jobs]
        outcomes: dict[int, Outcome] = {}
        while len(outcomes) < len(children):
            time.sleep(0.01)
            stop = partners and any(outcome.status != "ok" for outcome in outcomes.values())
            for number, child in enumerate(children):
                if number not in outcomes and (outcome := child.poll(stop)):
                    outcomes[number] = outcome
        return [outcomes[number] for number in range(len(children))]


class _Child:
    def __init__(self, job: Job, timeout: float, stack: contextlib.ExitStack) -> None:
        self._timeout = timeout
        self._said: dict[str, Any] = {"step": "Python's start-up", "patience": max(1, _START_SECONDS / timeout)}
        self._bytes_read = 0
        self._heard_at = time.monotonic()
        # Files, not pipes: a chatty driver cannot fill one, and a stray grandchild cannot hold one open.
        self._answers = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._output = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        script = str(Path(__file__).with_name("child_main.py"))
        try:
            self._process = subprocess.Popen(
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

    def poll(self, stop: bool) -> Outcome | None:
        """The outcome, once there is one."""
        code = self._process.poll()
        self._listen()
        said, step, allowed = self._said, self._said["step"], self._said["patience"] * self._timeout
        if "value" in said:
            outcome = Outcome("ok", said["value"], step)
        elif "error" in said:
            outcome = Outcome("error", None, step, said["error"], said["message"])
        elif code is not None:
            how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
            outcome = Outcome("crash", step=step, detail=f"died in {step} with {how}")
        elif time.monotonic() > self._heard_at + allowed:
            outcome = Outcome("hang", step=step, detail=f"no answer from {step} in {allowed:g} s")
        elif stop:
            outcome = Outcome("stopped", step=step, detail="its partner failed")
        else:
            return None
        start = max(0, os.fstat(self._output.fileno()).st_size - _OUTPUT_BYTES)
        output = os.pread(self._output.fileno(), _OUTPUT_BYTES, start).decode(errors="replace")
        if outcome.status == "crash" and output.strip():
            # Intel's driver says where it aborted, over two lines.
            last_words = " ".join(" ".join(output.strip().splitlines()[-2:]).split())[-_LAST_CHARACTERS:]
            outcome = replace(outcome, detail=f'{outcome.detail}, after printing "{last_words}"')
        return replace(outcome, output=output)

    def _listen(self) -> None:
        for line in os.pread(self._answers.fileno(), _ANSWER_BYTES, self._bytes_read).split(b"\n")[:-1]:
            self._said.update(json.loads(line))
            self._bytes_read += len(line) + 1
            self._heard_at = time.monotonic()

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # A process stuck inside a kernel driver outlives SIGKILL. It must not take us with it.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
