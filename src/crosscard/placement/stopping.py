"""Stops a run's processes, and says what it is waiting for."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from crosscard.placement import processes
from crosscard.placement.console import Console
from crosscard.placement.role_process import RoleProcess

_TICK = 0.1
_SILENT_SECONDS = 1.0
_LONGER = "To wait longer, start the run with --stop-timeout SECONDS"


class Stopper:
    """`patient` says whether to go on waiting for a deadline."""

    def __init__(self, console: Console, patient: Callable[[float], bool]) -> None:
        self._console = console
        self._patient = patient

    def ask(self, roles: Sequence[RoleProcess], interrupt: bool, seconds: float) -> None:
        """Give `roles` the chance to save and end, and wait for all of their processes.

        Ctrl-C goes to a whole group, as from a terminal. SIGTERM goes to a process only once its parent has gone: a
        trainer whose data loaders were ended with it would fail before it had saved.
        """
        waiting = self._waiting(seconds, "Ctrl-C" if interrupt else "SIGTERM")
        members = {role.name: role.members() for role in roles}  # while each still has its parent
        groups = {role.process.pid for role in roles if interrupt}
        for group in groups:
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGINT)
        asked: set[psutil.Process] = set()
        while any(members.values()):
            for process in {each for alive in members.values() for each in alive} - asked:
                with suppress(OSError, psutil.Error):
                    if process.ppid() == os.getpid() and os.getpgid(process.pid) not in groups:
                        asked.add(process)
                        processes.send([process], signal.SIGTERM)
            if not waiting(", ".join(name for name, alive in members.items() if alive)):
                return
            time.sleep(_TICK)
            members = {role.name: role.members() for role in roles}

    def end(self, role: RoleProcess, seconds: float) -> None:
        """End what is left of one role."""
        deadline = time.monotonic() + seconds
        self._stop_tree(role.members, lambda: self._patient(deadline))

    def end_all(self, roles: Sequence[RoleProcess], seconds: float) -> None:
        """End every process, those that no role owns up to included."""
        waiting = self._waiting(seconds, "SIGTERM")

        def names() -> str:
            owners = {process: role.name for role in roles for process in role.members()}
            return ", ".join({owners.get(each, f"process {each.pid}"): None for each in processes.descendants()})

        self._stop_tree(processes.descendants, lambda: waiting(names()))

    def _stop_tree(self, find: Callable[[], list[psutil.Process]], patient: Callable[[], bool]) -> None:
        if left := processes.stop_tree(find, patient):
            self._console.say(f"processes {left} outlived SIGKILL, so they are stuck in a driver; see dmesg")

    def _waiting(self, seconds: float, cause: str) -> Callable[[str], bool]:
        since, announced = time.monotonic(), False

        def waiting(who: str) -> bool:
            nonlocal announced
            waited = time.monotonic() - since
            if not self._patient(since + seconds):
                if who and waited >= seconds:
                    self._console.say(f"{who} did not end within {seconds:g} s of {cause}, and is cut off. {_LONGER}")
                return False
            if who and not announced and waited > _SILENT_SECONDS:
                announced = True
                hurry = "; Ctrl-C again kills it now" if cause == "Ctrl-C" else ""
                self._console.say(f"waiting up to {seconds:g} s (--stop-timeout) for {who} to end{hurry}")
            return True

        return waiting
