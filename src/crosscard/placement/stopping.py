"""Stops a run's processes, and says what it is waiting for."""

import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

import psutil

from crosscard.placement import processes
from crosscard.placement.console import Console
from crosscard.placement.request import TRAINER

_TICK = 0.1
_SILENT_SECONDS = 1.0
_LONGER = "To wait longer, start the run with --stop-timeout SECONDS"


class Stopper:
    """`roles` names each role's process group. `patient` says whether to go on waiting for a deadline."""

    def __init__(self, roles: Mapping[int, str], console: Console, patient: Callable[[float], bool]) -> None:
        self._roles = roles
        self._console = console
        self._patient = patient

    def interrupt(self, trainer_seconds: float, server_seconds: float) -> None:
        """Pass Ctrl-C on as a terminal would, so that `finally` blocks run and checkpoints are saved."""
        started = time.monotonic()
        for group in self._roles:
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGINT)
        # A whole group, as `accelerate launch` leaves at once while its child saves.
        for name in sorted(self._roles.values(), key=lambda name: name != TRAINER):
            seconds = trainer_seconds if name == TRAINER else server_seconds
            waiting = self._waiting(started, seconds, "Ctrl-C")
            while any(self._role(process) == name for process in processes.descendants()):
                if not waiting(name):
                    break
                time.sleep(_TICK)

    def terminate(self, seconds: float) -> None:
        waiting = self._waiting(time.monotonic(), seconds, "SIGTERM")
        if left := processes.stop_tree(processes.descendants, lambda: waiting(self._names(processes.descendants()))):
            self._console.say(f"processes {left} outlived SIGKILL, so they are stuck in a driver; see dmesg")

    def _waiting(self, since: float, seconds: float, cause: str) -> Callable[[str], bool]:
        announced = False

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

    def _role(self, process: psutil.Process) -> str | None:
        with suppress(ProcessLookupError):
            return self._roles.get(os.getpgid(process.pid), f"process {process.pid}")
        return None

    def _names(self, alive: Iterable[psutil.Process]) -> str:
        return ", ".join(dict.fromkeys(filter(None, map(self._role, alive))))
