"""Draws a fault from its seed, plays it out, and judges the survivors."""

import os
import random
import secrets
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.faults.player import PATIENCE, check
from benchmarks.faults.process import Process
from benchmarks.hosts import ADDRESSES

KILL_BOUND = 5.0
FREEZE_SLACK = 2.0
PORT = 29500
ESTABLISHED, CLOSE_WAIT = "01", "08"


@dataclass(frozen=True)
class Fault:
    seed: int
    kind: str
    transport: str
    receivers: int
    during: str
    """`first` is a connection's first sync, which is dense and includes linking."""
    stream: bool
    victim: int
    """0 is the sender."""
    point: float
    delay: float
    forks: bool
    then: str

    @classmethod
    def draw(cls, seed, transports=("shm", "gloo")):
        pick = random.Random(seed)
        kind, receivers = pick.choice(["kill", "kill", "freeze"]), pick.choice([1, 2])
        return cls(
            seed=seed,
            kind=kind,
            transport=pick.choice(transports),
            receivers=receivers,
            during=pick.choice(["first", "dense", "delta"]),
            stream=pick.random() < 0.5,
            victim=pick.choice([0, pick.randint(1, receivers)]),
            point=pick.random(),
            delay=pick.choice([0, pick.uniform(0, 0.01)]),
            forks=pick.random() < 0.25,
            then=pick.choice(["exit", "restart", "restart", "restart", *["thaw"] * 2 * (kind == "freeze")]),
        )


class Arena:
    def __init__(self, folder, timeout, hosts=None):
        """With `hosts`, the sender is on the first, and the receivers on the second."""
        self.address = f"tcp://{ADDRESSES[0]}:{PORT}" if hosts else f"{folder}/sync"
        self.timeout, self.hosts, self.token = timeout, hosts, secrets.token_hex(32)
        self.pool, self.orphans, self.lines, self.notes = [], [], {}, {}

    def run(self, fault):
        """Seconds from the fault to each survivor's error."""
        shape = fault.transport, fault.during, fault.stream
        if shape not in self.lines:
            players = self.start(fault, 1)
            for player in players:
                player.tell("count_lines")
            self.lines[shape] = [player.answer() for player in players]
            self.finish(players)
        timeout = self.timeout if fault.kind == "freeze" else PATIENCE / 2
        players = self.start(fault, fault.receivers)
        for player in players:
            player.ask("set_timeout", seconds=timeout)
        victim = players[fault.victim]
        survivors = [player for player in players if player is not victim]
        if fault.forks:
            self.orphans.append(victim.ask("fork"))
        point = 1 + int(fault.point * self.lines[shape][min(fault.victim, 1)])
        number = signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP
        for player in players[::-1]:
            if player is players[0]:
                self.wait_for_connections(player, fault.receivers)
            if player is victim:
                player.tell("suffer", number=number, point=point, delay=fault.delay)
            else:
                player.tell("sync_until_error")
        blow = victim.answer()
        check("struck" in blow, f"an error came before the fault: {blow}")
        self.notes["place"], seconds = blow["place"], []
        for outcome in [player.answer() for player in survivors]:
            seconds.append(outcome["at"] - max(blow["struck"], outcome["started"]))
            if fault.kind == "kill":
                check(outcome["error"] == "PeerLostError" and seconds[-1] < KILL_BOUND, (seconds, outcome))
            else:
                check("deadline" in outcome["text"] or "Waited" in outcome["text"], outcome)
                check(timeout * 0.99 < outcome["at"] - outcome["started"] or fault.receivers > 1, outcome)
                check(seconds[-1] < timeout + FREEZE_SLACK, (seconds, outcome))
        if fault.then == "exit":
            for player in survivors:
                player.pipe.send(None)
            for player in survivors:
                player.check_exit()
            victim.kill()
        else:
            self.recover(fault, players)
        return seconds

    def recover(self, fault, players):
        victim = players[fault.victim]
        if fault.then == "thaw":
            os.kill(victim.pid, signal.SIGCONT)
            victim.answer()
        else:
            victim.kill()
            self.pool[fault.victim] = players[fault.victim] = Process()
            self.open(players[fault.victim], fault, fault.victim, fault.receivers)
        for player in players:
            player.ask("set_timeout", seconds=PATIENCE / 2)
        modes = [self.sync(players), self.sync(players)]
        check(modes == ["dense", "dense" if fault.during == "dense" else "delta"], modes)
        self.finish(players)

    def start(self, fault, receivers):
        self.pool = [player for player in self.pool if not player.pipe.closed]
        while len(self.pool) <= receivers:
            self.pool.append(Process())
        players = self.pool[: 1 + receivers]
        for number, player in enumerate(players):
            self.open(player, fault, number, receivers)
        if fault.during != "first":
            self.sync(players)
        return players

    def open(self, player, fault, number, receivers):
        options = {"receivers": receivers, "transport": fault.transport, "delta": fault.during != "dense"}
        role = "receiver" if number else "sender"
        options |= {"host": self.hosts and self.hosts[bool(number)], "token": self.token}
        player.ask("open", role=role, address=self.address, stream=fault.stream, **options)

    def sync(self, players):
        for player in players:
            player.tell("sync")
        outcomes = [player.answer() for player in players]
        check("error" not in outcomes[0] and outcomes.count(outcomes[0]) == len(players), outcomes)
        return outcomes[0]["mode"]

    def finish(self, players):
        for player in players:
            player.ask("close")
        check(not os.path.exists(self.address), "the socket file stayed behind")

    def wait_for_connections(self, sender, count):
        """A peer can only be missed once it has been met."""
        deadline = time.monotonic() + PATIENCE
        while self.count_connections(sender) < count:
            check(time.monotonic() < deadline, "the receivers did not connect")
            time.sleep(0.005)

    def count_connections(self, sender):
        if not self.hosts:
            return Path("/proc/net/unix").read_text().count(self.address) - 1  # one is the listener
        rows = [line.split() for line in Path(f"/proc/{sender.pid}/net/tcp").read_text().splitlines()]
        return sum(row[1].endswith(f":{PORT:04X}") and row[3] in (ESTABLISHED, CLOSE_WAIT) for row in rows)

    def clear(self, everyone):
        while self.orphans:
            os.kill(self.orphans.pop(), signal.SIGKILL)
        for player in self.pool if everyone else ():
            player.kill()
