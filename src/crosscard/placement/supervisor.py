"""Starts the roles in order, watches them, starts a server again, and stops them all when the run is over."""

import signal
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection

import msgspec

from crosscard.placement import processes
from crosscard.placement.console import Console, View
from crosscard.placement.plan import Plan
from crosscard.placement.request import TRAINER
from crosscard.placement.restarts import Restarts
from crosscard.placement.role_process import Ending, RoleProcess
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
    save: float
    """For the trainer to end after a signal to the run."""


class Outcome(msgspec.Struct, frozen=True):
    """A run's exit status and, when a role failed, that role's last output."""

    status: int
    last_output: tuple[str, ...] = ()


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
        restarts: int = 0,
    ) -> None:
        self._plan = plan
        self._environ = {**environ, **(sweeper.env if sweeper else {})}
        self._sweeper = sweeper
        self._deadlines = deadlines
        self._launcher = launcher
        self._console = Console(view)
        self._stopper = Stopper(self._console, self._patient)
        self._restarts = Restarts(restarts)
        self._roles: list[RoleProcess] = []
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
                try:
                    self._watch()
                except Ending as death:
                    self._restart(death)
                if self._trainer_runs():
                    self._restarts.look(self._roles)
        except Ending as caught:
            ending = self._settle(caught)
        failed = self._failed(ending)
        if not failed:
            self._console.say(f"{ending}; stopping")
        self._stop()
        self._drain()
        if ending.status == 0 and TRAINER not in self._plan.roles:  # with a trainer, its success settles that
            failed = [role for role in self._roles if engine_died(role.relay.tail.copy())]
            ending = Ending(f"the engine of {failed[0].name} died", 1) if failed else ending
        for role in failed:
            self._quote(role)
        if failed:  # only now, or the other roles' last words would bury it
            self._console.say(str(ending), _DRAIN_SECONDS)
        return Outcome(ending.status, tuple(line for role in failed for line in role.relay.tail.copy()))

    def _quote(self, role: RoleProcess) -> None:
        if role.name != TRAINER and (tail := tuple(role.relay.tail.copy())):
            quoted = "".join(f"\n  | {line}" for line in last_words(tail))
            self._console.say(f"the last lines of {role.name}:{quoted}", _DRAIN_SECONDS)

    def _trainer_runs(self) -> bool:
        return any(role.name == TRAINER and not role.ending() for role in self._roles)

    def _restart(self, death: Ending) -> None:
        """Start a server again, or raise. With no trainer to catch it up, it would serve its first weights."""
        server, restarts = death.role, self._restarts
        if server is None or not (restarts.applies_to(server) and self._trainer_runs()):
            raise death
        if restarts.used == restarts.limit:
            raise Ending(f"{death}, after {restarts.used} restart(s) (--restarts)", death.status or 1, server)
        restarts.used += 1
        self._stopper.end(server, min(self._deadlines.stop, _LAST_CHANCE_SECONDS))  # its engine may still hold the card
        server.relay.join(_LAST_CHANCE_SECONDS)
        self._quote(server)
        self._console.explain(tuple(server.relay.tail.copy()), _DRAIN_SECONDS)
        self._console.say(f"{death}; starting it again ({restarts.used} of {restarts.limit}, --restarts)")
        self._roles[self._roles.index(server)] = self._started(server.name)

    def _failed(self, ending: Ending) -> list[RoleProcess]:
        """The roles to blame. A trainer often notices that its server is broken before the server has exited."""
        if ending.role is None or ending.status == 0:
            return []
        if ending.role.name != TRAINER:
            return [ending.role]
        return [*(role for role in self._roles if role.plan.endpoint and not role.plan.endpoint.healthy()), ending.role]

    def _start(self) -> None:
        for name, plan in self._plan.roles.items():
            # vLLM measures a card's free memory as it loads, so roles that share one start in turn.
            earlier = [role for role in self._roles if name == TRAINER or set(role.plan.cards) & set(plan.cards)]
            while any(role.healthy_by for role in earlier):
                self._watch()
            self._roles.append(self._started(name))

    def _started(self, name: str) -> RoleProcess:
        role = RoleProcess(name, self._plan.roles[name], self._environ, self._console)
        if self._sweeper:
            self._sweeper.watch(role.process.pid)
        if role.plan.endpoint:
            role.healthy_by = time.monotonic() + self._deadlines.startup
            self._console.say(f"waiting for {name} at {role.plan.endpoint.url}")
        return role

    def _check_health(self) -> None:
        for role in self._roles:
            if role.healthy_by is None or role.plan.endpoint is None:
                continue
            if role.plan.endpoint.healthy():
                role.healthy_by = None
                self._console.say(f"{role.name} is healthy")
            elif time.monotonic() > role.healthy_by:
                waited = f"{self._deadlines.startup:g} s (--startup-timeout)"
                raise Ending(f"{role.name} was not healthy at {role.plan.endpoint.url} after {waited}", 124, role)

    def _watch(self) -> None:
        """Wait a moment, and raise if the run is over."""
        self._listen(_TICK)
        if self._orphaned_at is not None:
            raise Ending("the launcher was killed", 128 + signal.SIGKILL)
        if self._signals:
            raise Ending(f"got {signal.Signals(self._signals[0]).name}", 128 + self._signals[0])
        if endings := [ending for role in self._roles if (ending := role.ending())]:
            # Of two that ended in the same moment, a killed role is the likelier cause of the other's failure.
            raise max(endings, key=lambda ending: (ending.status > 128, ending.status > 0))
        self._check_health()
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
            pid = processes.first_stopped(role.members())
            role.seconds_frozen = role.seconds_frozen + 1 if pid else 0
            if role.seconds_frozen > self._deadlines.freeze:
                waited = f"{self._deadlines.freeze:g} s (--freeze-timeout)"
                raise Ending(f"process {pid} of {role.name} has been stopped for {waited}", 124, role)

    def _settle(self, ending: Ending) -> Ending:
        """A server that ends without an error still fails the run, unless the trainer gets to finish too."""
        if ending.status != 0 or TRAINER not in self._plan.roles:
            return ending
        server, trainer = next(role for role in self._roles if role.ending()), self._roles[-1]
        if trainer.name != TRAINER:
            return Ending(f"{server.name} ended before the trainer could start", 1, server)
        deadline = time.monotonic() + self._deadlines.stop
        while trainer.ending() is None and not self._signals and self._patient(deadline):
            time.sleep(_TICK)
        last = trainer.ending()
        if last and last.status == 0:
            return last
        # vLLM exits with 0 after its engine has died, so the cause is in the server's output.
        return Ending(f"{server.name} ended while the trainer was running", last.status if last else 1, server)

    def _patient(self, deadline: float) -> bool:
        self._listen(0)
        if self._orphaned_at is not None:
            deadline = min(deadline, self._orphaned_at + ORPHANED_STOP_SECONDS)
        return time.monotonic() < deadline and self._signals.count(signal.SIGINT) < 2

    def _stop(self) -> None:
        """The trainer goes first, as it may need its servers to finish a step before it can save."""
        stopper, seconds = self._stopper, self._deadlines.stop
        interrupt, last_chance = signal.SIGINT in self._signals, min(seconds, _LAST_CHANCE_SECONDS)
        for role in self._roles:
            if role.name == TRAINER and (self._signals or not role.ending()):
                stopper.ask([role], interrupt, self._deadlines.save if self._signals else seconds)
                stopper.end(role, last_chance)
        if interrupt:
            stopper.ask(self._roles, interrupt, seconds)
        stopper.end_all(self._roles, last_chance if interrupt else seconds)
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
