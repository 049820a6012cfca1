"""Runs a plan, and leaves nothing behind whichever process dies.

No process can clean up after its own SIGKILL, so there are two. The launcher is the one that the user started. Its
child, the supervisor, lives in a session of its own and runs the roles. Each stops the whole tree if the other goes.
If both go at once, the sweeper does.
"""

import multiprocessing
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection

import msgspec
import psutil

from crosscard.placement import processes
from crosscard.placement.console import Console, View
from crosscard.placement.plan import Plan
from crosscard.placement.programs import require_program
from crosscard.placement.supervisor import ORPHANED_STOP_SECONDS, Deadlines, Outcome, Supervisor
from crosscard.placement.sweeper import Sweeper

# What a supervisor may need past the stop deadline, to kill the roles and drain their output.
_SUPERVISOR_SECONDS = 40.0
_ECHO_SECONDS = 0.25


def launch(plan: Plan, environ: Mapping[str, str], deadlines: Deadlines, view: View, restarts: int) -> Outcome:
    """Run `plan` until a role ends or a signal comes. Call it from the main thread."""
    for name, role in plan.roles.items():
        require_program(name, role.command, role.environment(environ))
    with closing(Sweeper(plan.folder)) as sweeper:  # first, or we would adopt it
        return _launch(plan, environ, deadlines, view, sweeper, restarts)


def _launch(
    plan: Plan, environ: Mapping[str, str], deadlines: Deadlines, view: View, sweeper: Sweeper, restarts: int
) -> Outcome:
    bystanders = set(processes.descendants())
    processes.adopt_orphans()
    ours, theirs = multiprocessing.Pipe()

    def supervise() -> None:
        ours.close()  # so that the launcher's death reads as the end of the pipe
        os.setsid()
        outcome = Supervisor(plan, environ, deadlines, theirs, view, sweeper, restarts).run()
        _remove_folder(plan)
        sweeper.close()
        with suppress(OSError):
            theirs.send_bytes(msgspec.json.encode(outcome))

    supervisor = multiprocessing.get_context("fork").Process(target=supervise)

    def tree() -> list[psutil.Process]:
        return [process for process in processes.descendants() if process not in bystanders]

    with ours, _forwarding_signals(ours) as signals:
        # The supervisor inherits the claims and we drop ours, so a frozen launcher holds no port.
        with theirs, ExitStack() as claims:
            for role in plan.roles.values():
                if role.endpoint:
                    claims.enter_context(role.endpoint.claim())
            if plan.folder:
                os.mkdir(plan.folder, 0o700)
            sys.stdout.flush()
            supervisor.start()
        try:
            return _await_outcome(ours, psutil.Process(supervisor.pid), signals, deadlines)
        finally:
            deadline = time.monotonic() + min(deadlines.stop, ORPHANED_STOP_SECONDS)
            processes.stop_tree(tree, lambda: time.monotonic() < deadline)
            supervisor.join(1)
            _remove_folder(plan)


@contextmanager
def _forwarding_signals(supervisor: Connection) -> Iterator[list[float]]:
    """Pass signals on to the supervisor, and yield the times at which they came."""
    times: list[float] = []

    def forward(number: int, _: object) -> None:
        # Wrappers such as `uv run` and `timeout` repeat one Ctrl-C, and a second one means "kill now".
        if times and time.monotonic() < times[-1] + _ECHO_SECONDS:
            return
        times.append(time.monotonic())
        with suppress(OSError):
            supervisor.send_bytes(bytes([number]))

    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        numbers.append(signal.SIGHUP)
    earlier = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield times
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _await_outcome(pipe: Connection, supervisor: psutil.Process, signals: list[float], deadlines: Deadlines) -> Outcome:
    seconds_frozen = 0
    with suppress(EOFError, OSError):
        while not signals or time.monotonic() < signals[0] + deadlines.save + deadlines.stop + _SUPERVISOR_SECONDS:
            if pipe.poll(1):
                return msgspec.json.decode(pipe.recv_bytes(), type=Outcome)
            seconds_frozen = seconds_frozen + 1 if supervisor.status() == psutil.STATUS_STOPPED else 0
            if seconds_frozen > deadlines.freeze:
                break
    Console().say("the supervisor process was killed or frozen; stopping")
    return Outcome(1)


def _remove_folder(plan: Plan) -> None:
    if plan.folder:
        shutil.rmtree(plan.folder, ignore_errors=True)
