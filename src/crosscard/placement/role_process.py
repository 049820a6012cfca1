"""One start of a role, and the processes that come of it."""

import os
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, cast

import psutil

from crosscard.placement import processes
from crosscard.placement.console import Console, Relay
from crosscard.placement.plan import RolePlan
from crosscard.placement.request import TRAINER


class Ending(Exception):
    """Why the run, or a role, ends. `role` is the one that ended or is to blame, if any."""

    def __init__(self, message: str, status: int, role: "RoleProcess | None" = None) -> None:
        super().__init__(message)
        self.status = status
        self.role = role


class RoleProcess:
    """It runs in a session of its own. `healthy_by` is its deadline, for as long as it is starting."""

    def __init__(self, name: str, plan: RolePlan, environ: Mapping[str, str], console: Console) -> None:
        self.name = name
        self.plan = plan
        self.seconds_frozen = 0
        self.healthy_by: float | None = None
        self._members: set[psutil.Process] = set()
        try:
            self.process = subprocess.Popen(
                plan.command,
                env=plan.environment(environ),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=processes.end_with_parent,
            )
        except OSError as error:
            raise Ending(f"cannot start {name} ({plan.command[0]}): {error.strerror}", 126) from None
        self.relay = Relay(name, cast(IO[bytes], self.process.stdout), console)
        self.relay.start()

    def ending(self) -> Ending | None:
        code = self.process.poll()
        if code is None:
            return None
        if code == 0:
            return Ending(f"{self.name} {'finished' if self.name == TRAINER else 'ended'}", 0, self)
        if code > 0:
            return Ending(f"{self.name} failed with status {code}", code, self)
        return Ending(f"{self.name} was ended by signal {-code} ({signal.strsignal(-code)})", 128 - code, self)

    def members(self) -> list[psutil.Process]:
        """Its living processes. One that leaves the session, as torchrun's ranks do, is remembered once seen."""
        members: dict[int, psutil.Process] = {}
        for process in processes.descendants():  # a parent comes before its children
            with suppress(OSError, psutil.Error):
                if process in self._members or os.getsid(process.pid) == self.process.pid or process.ppid() in members:
                    members[process.pid] = process
        self._members = set(members.values())
        return list(members.values())
