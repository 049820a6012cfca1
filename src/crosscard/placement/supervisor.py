"""Starts the roles in order, watches them, and stops them all when one ends."""

import signal
import subprocess
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import IO, cast

import msgspec

from crosscard.placement import processes
from crosscard.placement.console import Console, Relay, View
from crosscard.placement.plan import Plan, RolePlan
from crosscard.placement.request import TRAINER
from crosscard.placement.server_log import engine_died, last_words
from crosscard.placement.stopping import Stopper
from crosscard.placement.sweeper import Sweeper

_TICK = 0.1
_DRAIN_SECONDS = 10.0
_LAST_CHANCE_SECONDS = 3.0
# Once the launcher or the supervisor is killed, nobody waits for a clean shutdown, and the next run wants the cards.
ORPHANED_STOP_SECONDS = 3.0


class Deadlines(msgspec.Struct, frozen=True):
    """In seconds: for a server to become healthy, for a role to end once asked, and for it to stay frozen."""

    startup: float
    stop: float
    freeze: float
    interrupt: float = 0
    """For the trainer to end after Ctrl-C, where that is longer than `stop`."""


class Outcome(msgspec.Struct, frozen=True):
    """A run's exit status and, when a role failed, that role's last output."""

    status: int
    last_output: tuple[str, ...] = ()


class _Ending(Exception):
    """Why the run ends. `role` is the one that failed, if any did."""

    def __init__(self, message: str, status: int, role: "_Role | None" = None) -> None:
        super().__init__(message)
        self.status = status
        self.role = role


class _Role:
    def __init__(self, name: str, plan: RolePlan, environ: Mapping[str, str], console: Console) -> None:
        self.name = name
        self.endpoint = plan.endpoint
        self.seconds_frozen = 0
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
            raise _Ending(f"cannot start {name} ({plan.command[0]}): {error.strerror}", 126) from None
        self.relay = Relay(name, cast(IO[bytes], self.process.stdout), console)
        self.relay.start()

    def ending(self) -> _Ending | None:
        code = self.process.poll()
        if code is None:
            return None
        if code == 0:
            return _Ending(f"{self.name} {'finished' if self.name == TRAINER else 'ended'}", 0)
        if code > 0:
            return _Ending(f"{self.name} failed with status {code}", code, self)
        return _Ending(f"{self.name} was ended by signal {-code} ({signal.strsignal(-code)})", 128 - code, self)


class Supervisor:
    """Runs a plan in this process, which must have no other children. `launcher` carries the user's signals."""

    def __init__(
        self,
        plan: Plan,
        environ: Mapping[str, str],
        deadlines: Deadlines,
        launcher: Connection,
        view: View | None = None,
        sweeper: Sweeper | None = None,
    ) -> None:
        self._plan = plan
        self._environ = {**environ, **(sweeper.env if sweeper else {})}
        self._sweeper = sweeper
        self._deadlines = deadlines
        self._launcher = launcher
        self._console = Console(view)
        self._roles: list[_Role] = []
        self._signals: list[int] = []
        self._orphaned_at: float | None = None
        self._next_inspection = 0.0

    def run(self) -> Outcome:
        processes.adopt_orphans()
        # A scheduler signals every process of a job. Handling SIGINT also keeps roles from inheriting an ignored one.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, lambda *_: self._signals.append(signal.SIGTERM))
        try:
            self._start()
            while True:
                self._watch()
        except _Ending as caught:
            ending = self._settle(caught)
        failed = self._failed(ending)
        if not failed:
            self._console.say(f"{ending}; stopping")
        self._stop()
        self._drain()
        if ending.status == 0 and TRAINER not in self._plan.roles:  # with a trainer, its success settles that
            failed = [role for role in self._roles if engine_died(role.relay.tail.copy())]
            ending = _Ending(f"the engine of {failed[0].name} died", 1) if failed else ending
        tails = {role.name: tuple(role.relay.tail.copy()) for role in failed}
        for name, tail in tails.items():
            if name != TRAINER and tail:
                quoted = "".join(f"\n  | {line}" for line in last_words(tail))
                self._console.say(f"the last lines of {name}:{quoted}", _DRAIN_SECONDS)
        if failed:  # only now, or the other roles' last words would bury it
            self._console.say(str(ending), _DRAIN_SECONDS)
        return Outcome(ending.status, sum(tails.values(), ()))

    def _failed(self, ending: _Ending) -> list[_Role]:
        """The roles to blame. A trainer often notices that its server is broken before the server has exited."""
        if ending.role is None or ending.role.name != TRAINER:
            return [ending.role] if ending.role else []
        broken = [role for role in self._roles if role.endpoint and not role.endpoint.healthy()]
        return [*broken, ending.role]

    def _start(self) -> None:
        for name in self._plan.roles:
            if name != TRAINER:
                self._start_role(name)
        deadline = time.monotonic() + self._deadlines.startup
        for server in self._roles:
            self._await_health(server, deadline)
        if TRAINER in self._plan.roles:
            self._start_role(TRAINER)

    def _start_role(self, name: str) -> None:
        self._roles.append(_Role(name, self._plan.roles[name], self._environ, self._console))
        if self._sweeper:
            self._sweeper.watch(self._roles[-1].process.pid)

    def _await_health(self, server: _Role, deadline: float) -> None:
        if server.endpoint is None:
            return
        url = server.endpoint.url
        self._console.say(f"waiting for {server.name} at {url}")
        while not server.endpoint.healthy():
            self._watch()
            if time.monotonic() > deadline:
                waited = f"{self._deadlines.startup:g} s (--startup-timeout)"
                raise _Ending(f"{server.name} was not healthy at {url} after {waited}", 124, server)
        self._console.say(f"{server.name} is healthy")

    def _watch(self) -> None:
        """Wait a moment, and raise if the run is over."""
        self._listen(_TICK)
        if self._orphaned_at is not None:
            raise _Ending("the launcher was killed", 128 + signal.SIGKILL)
        if self._signals:
            raise _Ending(f"got {signal.Signals(self._signals[0]).name}", 128 + self._signals[0])
        if endings := [ending for role in self._roles if (ending := role.ending())]:
            # Of two that ended in the same moment, a killed role is the likelier cause of the other's failure.
            raise max(endings, key=lambda ending: (ending.status > 128, ending.status > 0))
        if time.monotonic() >= self._next_inspection:
            self._next_inspection = time.monotonic() + 1
            processes.reap_orphans(keep=(role.process.pid for role in self._roles))
            self._refuse_frozen()

    def _listen(self, seconds: float) -> None:
        if self._orphaned_at is not None:
            return
        try:
            if self._launcher.poll(seconds):
                self._signals.append(self._launcher.recv_bytes()[0])
        except (EOFError, OSError):
            self._orphaned_at = time.monotonic()

    def _refuse_frozen(self) -> None:
        # Inspections are counted and no clock is read, so a job that a scheduler suspends whole comes back unharmed.
        for role in self._roles:
            pid = processes.stopped_in_tree(role.process.pid)
            role.seconds_frozen = role.seconds_frozen + 1 if pid else 0
            if role.seconds_frozen > self._deadlines.freeze:
                waited = f"{self._deadlines.freeze:g} s (--freeze-timeout)"
                raise _Ending(f"process {pid} of {role.name} has been stopped for {waited}", 124, role)

    def _settle(self, ending: _Ending) -> _Ending:
        """A server that ends without an error still fails the run, unless the trainer gets to finish too."""
        if ending.status != 0 or TRAINER not in self._plan.roles:
            return ending
        server, trainer = next(role for role in self._roles if role.ending()), self._roles[-1]
        if trainer.name != TRAINER:
            return _Ending(f"{server.name} ended before the trainer could start", 1, server)
        deadline = time.monotonic() + self._deadlines.stop
        while trainer.ending() is None and not self._signals and self._patient(deadline):
            time.sleep(_TICK)
        last = trainer.ending()
        if last and last.status == 0:
            return last
        # vLLM exits with 0 after its engine has died, so the cause is in the server's output.
        return _Ending(f"{server.name} ended while the trainer was running", last.status if last else 1, server)

    def _patient(self, deadline: float) -> bool:
        self._listen(0)
        if self._orphaned_at is not None:
            deadline = min(deadline, self._orphaned_at + ORPHANED_STOP_SECONDS)
        return time.monotonic() < deadline and self._signals.count(signal.SIGINT) < 2

    def _stop(self) -> None:
        stopper = Stopper({role.process.pid: role.name for role in self._roles}, self._console, self._patient)
        seconds = self._deadlines.stop
        if signal.SIGINT in self._signals:
            started = time.monotonic()
            stopper.interrupt(max(self._deadlines.interrupt, seconds), seconds)
            seconds = max(seconds - int(time.monotonic() - started), min(seconds, _LAST_CHANCE_SECONDS))
        stopper.terminate(seconds)
        processes.reap_orphans(keep=())

    def _drain(self) -> None:
        """Wait for the roles' last output, for as long as its reader keeps taking it."""
        started = time.monotonic()
        for role in self._roles:
            while role.relay.is_alive():
                if time.monotonic() > max(started, self._console.out.written_at) + _DRAIN_SECONDS:
                    self._console.say(f"gave up on the last output of {role.name} after {_DRAIN_SECONDS:g} s")
                    return
                role.relay.join(_TICK)
