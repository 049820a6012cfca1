"""Draws a fault for a trainer and three servers from its seed, plays it out, and judges the survivors."""

import contextlib
import os
import random
import signal
import sys
import time
from dataclasses import dataclass
from functools import partial
from multiprocessing import Pipe, RawValue

import torch

from benchmarks.faults.player import PATIENCE, check
from benchmarks.faults.process import Process
from benchmarks.faults.servers.server import Server, target_of
from benchmarks.faults.servers.trainer import URLS, Trainer, path_of
from benchmarks.faults.servers.weights import STEPS, tensors_of, words_at
from crosscard.sync.format.frames import SLOTS
from crosscard.sync.format.image import BLOCK
from crosscard.sync.format.manifest import parse_manifest

FAULTY = ("mixed", "false stamp", "stale")
"""Responses: from two versions, stamped as from another, or begun after the trainer had sent a later one."""
ROOM = {"all": 1 << 30, "some": 1 << 10, "half": 1 << 15, "none": 0}
"""Bytes that may be staged: `some` is a part of a delta, and `half` of a dense version."""
TRAINER = 3
"""The trainer's place in the pool, after the servers."""


@dataclass(frozen=True)
class Fault:
    seed: int
    kind: str
    victim: int
    min_servers: int | None
    during: str
    """`first` includes connecting. In `catch-up`, the server `behind` has lost its connection since the last sync. In
    `return` it has lost its version too, and the fault may strike while it is caught up between two syncs."""
    behind: int
    stream: bool
    background: bool
    room: str
    point: float
    delay: float
    then: str
    outlasts: bool
    """Whether a frozen trainer stays so beyond the servers' deadline, even if no engine waits for it."""

    @classmethod
    def draw(cls, seed):
        pick = random.Random(seed)
        kind = pick.choice(["kill", "kill", "freeze"])
        return cls(
            seed=seed,
            kind=kind,
            victim=pick.choice([0, 1, 2, TRAINER, TRAINER]),
            min_servers=pick.choice([2] * 7 + [None]),
            during=pick.choice(["first", *["delta"] * 5, *["catch-up"] * 2, *["return"] * 2]),
            behind=pick.randrange(3),
            stream=pick.random() < 0.5,
            background=pick.random() < 0.5,
            room=pick.choice(["all", "all", "all", "some", "half", "none"]),
            point=pick.random(),
            delay=pick.choice([0, 0, pick.uniform(0, 0.005)]),
            then=pick.choice(["restart", *["thaw"] * 2 * (kind == "freeze")]),
            outlasts=pick.random() < 0.25,
        )


class Arena:
    """`sabotage` is a negative control.

    It takes away the `pause`, a server's `refusal` to run on torn weights, its `gate`, or the renewal of its `stamp`.
    """

    def __init__(self, folder, timeout, sabotage=None):
        self.folder, self.timeout, self.sabotage = folder, timeout, sabotage
        os.environ["CROSSCARD_ADDRESS"] = f"{folder}/sync"
        self.blows, blows = Pipe(duplex=False)
        # In shared memory, so that a killed server's count outlives it.
        self.counted, self.promised = dict.fromkeys(("whole", *FAULTY), 0), RawValue("q")
        self.responses = [{kind: RawValue("q") for kind in self.counted} for _ in URLS]
        self.regained = [RawValue("b") for _ in URLS]
        server = partial(Server, blows=blows, responses=self.responses, promised=self.promised, regained=self.regained)
        self.kinds = [server] * 3 + [partial(Trainer, blows=blows, promised=self.promised)]
        self.pool, self.lines, self.step, self.opened, self.notes = [], {}, 0, None, {}

    def run(self, fault):
        """Seconds from the fault until the trainer's sync had ended without the victim, or every engine answered."""
        try:
            seconds = self.play(fault)
        finally:
            for kind, before in self.counted.items():
                self.counted[kind] = sum(each[kind].value for each in self.responses)
                self.notes[kind] = self.counted[kind] - before
        check(not any(self.notes[kind] for kind in FAULTY), "a response was faulty")
        return [seconds]

    def play(self, fault):
        shape = fault.victim == TRAINER, fault.victim == fault.behind, fault.during, fault.stream
        if shape not in self.lines:
            victim = self.start(fault)
            victim.ask("arm")
            self.take_version_away(fault)
            self.check_success(self.sync(fault))
            self.lines[shape] = victim.ask("disarm")
        victim = self.start(fault)
        number = signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP
        victim.ask("arm", number=number, point=1 + int(fault.point * self.lines[shape]), delay=fault.delay)
        self.take_version_away(fault)
        seconds = self.lose_trainer(fault) if fault.victim == TRAINER else self.lose_server(fault)
        self.recover(fault)
        return seconds

    def take_version_away(self, fault):
        """And wait until the trainer has brought it back unasked, or the fault has struck."""
        if fault.during == "return":
            server, deadline = self.pool[fault.behind], time.monotonic() + PATIENCE
            self.regained[fault.behind].value = 0
            with contextlib.suppress(OSError):
                server.tell("lose_version")
            while not (self.blows.poll() or self.regained[fault.behind].value):
                check(time.monotonic() < deadline, "a server that lost its version was not caught up")
                time.sleep(0.005)

    def lose_server(self, fault):
        before, victim, url = self.step, self.pool[fault.victim], URLS[fault.victim]
        outcome = self.sync(fault)
        with contextlib.suppress(OSError):  # in case its line never came
            victim.tell("strike")
        blow = self.wait_for_blow(fault)
        others = [number for number in range(3) if number != fault.victim]
        if "error" not in outcome and not outcome["left_out"]:  # it had done its part
            self.check_running(others, self.step)
            before, outcome = self.step, self.sync(fault)
        if fault.min_servers:
            self.check_success(outcome, left_out=[url])
        else:
            check("error" in outcome and outcome["at"] > blow["struck"], outcome)
            if not outcome["touched"]:
                self.check_running(others, before)
        if fault.then == "thaw":
            os.kill(victim.pid, signal.SIGCONT)
            victim.answer()
        return outcome["at"] - blow["struck"]

    def lose_trainer(self, fault):
        before, trainer = self.step, self.pool[TRAINER]
        self.begin_sync(fault)
        with contextlib.suppress(OSError):
            trainer.tell("strike")
        blow = self.wait_for_blow(fault)
        looks = [server.ask("call", name="look") for server in self.pool[:TRAINER]]
        seconds = time.monotonic() - blow["struck"]
        for look in looks:
            check(look["paused"] if look["torn"] else look["step"] in (before, self.step), looks)
        if fault.kind == "freeze" and fault.outlasts:
            time.sleep(max(0, 3.1 * self.timeout - seconds))
        if blow["state"] in ("connecting", "staging") and not blow["catching_up"]:
            self.check_running(range(3), before)
        if fault.then == "thaw":
            os.kill(trainer.pid, signal.SIGCONT)
            outcome = trainer.answer()
            trainer.answer()
            if "error" not in outcome:  # its own deadlines may have passed meanwhile, on servers that are well
                self.check_success(outcome, left_out=list(outcome["left_out"])[: 1 if fault.min_servers else 0])
        elif fault.kind == "kill":
            for number in range(3):  # an engine needs no trainer to resume it
                self.wait_until(number, lambda look: look["torn"] or not look["paused"])
        return seconds

    def wait_for_blow(self, fault):
        check(self.blows.poll(PATIENCE), "the victim hangs")
        blow = self.blows.recv()
        os.waitid(os.P_PID, self.pool[fault.victim].pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        lacked = fault.during == "catch-up" and fault.victim == fault.behind
        catching_up = blow["catching_up"] or (lacked and blow["state"] in ("staging", "staged", "committing"))
        self.notes |= {"place": blow["place"], "state": "catching up" if catching_up else blow["state"]}
        return blow

    def recover(self, fault):
        """The very next sync must reach all three."""
        if fault.then == "restart":
            if fault.victim == TRAINER:
                self.promised.value = 0
            self.pool[fault.victim].kill()
            self.pool[fault.victim] = self.spawn(fault.victim)
            if fault.victim == TRAINER:
                self.open(fault)
        else:
            for server in self.pool[:TRAINER]:  # a thawed server first works off the requests that it missed
                server.ask("call", name="look")
        spared = fault.victim != TRAINER and fault.min_servers
        if spared and fault.seed % 2:  # with no call from the trainer's user
            self.check_running([fault.victim], self.step)
        outcome = self.sync(fault)
        self.check_success(outcome)
        if spared:
            check(outcome["mode"] == "delta" and set(outcome["caught_up"]) <= {URLS[fault.victim]}, outcome)

    def start(self, fault):
        """Bring all four to where the fault's sync begins. They are kept from one fault to the next."""
        if not self.pool:
            self.pool, self.opened, self.step = [self.spawn(number) for number in range(4)], None, 0
        if fault.during == "first" or self.opened != [fault.min_servers]:
            self.open(fault)
            if fault.during != "first":
                self.check_success(self.sync(fault))
        if fault.during == "catch-up":
            self.pool[fault.behind].ask("call", name="hang_up")
        return self.pool[fault.victim]

    def spawn(self, number):
        player = Process(self.kinds[number])
        if number != TRAINER:
            path = path_of(self.folder, URLS[number])
            player.ask("open", path=path, number=number, sabotage=self.sabotage)
        return player

    def open(self, fault):
        options = {"min_servers": fault.min_servers, "pause": None if self.sabotage == "pause" else "wait"}
        self.pool[TRAINER].ask("open", folder=self.folder, timeout=self.timeout, **options)
        self.opened = [fault.min_servers]

    def begin_sync(self, fault):
        self.step = self.step % (STEPS - 1) + 1
        how = {"stream": fault.stream, "background": fault.background}
        self.pool[TRAINER].tell("sync", step=self.step, room=ROOM[fault.room], **how)

    def sync(self, fault):
        self.begin_sync(fault)
        return self.pool[TRAINER].answer()

    def check_success(self, outcome, left_out=()):
        check("error" not in outcome and list(outcome["left_out"]) == list(left_out), outcome)
        for number, url in enumerate(URLS):
            if url not in left_out:
                look = self.pool[number].ask("call", name="look")
                check(look == {"step": self.step, "paused": False, "torn": False}, (url, look, self.step, outcome))

    def check_running(self, numbers, step):
        for number in numbers:
            self.wait_until(number, lambda look: look == {"step": step, "paused": False, "torn": False})

    def wait_until(self, number, condition):
        deadline = time.monotonic() + 3 * self.timeout
        while not condition(look := self.pool[number].ask("call", name="look")):
            check(time.monotonic() < deadline, f"server {number} stays at {look}, after step {self.step}")
            time.sleep(0.05)

    def clear(self, everyone):
        self.promised.value *= not everyone
        while everyone and self.pool:
            self.pool.pop().kill()
        while self.blows.poll():
            self.blows.recv()


def preload():
    """Spare the children the work that would take most of their time: clearing a ring of 96 MiB, and imports."""
    slot = 1 << 18
    sizes = {"SLOT_BYTES": slot, "SLOT_BLOCKS": slot // BLOCK, "RING_BYTES": SLOTS * slot, "PATTERN_BYTES": slot}
    for name, module in list(sys.modules.items()):
        if name.startswith("crosscard.sync."):
            vars(module).update({key: size for key, size in sizes.items() if key in vars(module)})
    torch.set_num_threads(1)
    words = words_at(0).copy()
    target = target_of(words)
    target.accept(parse_manifest([(name, each.dtype, each.shape) for name, each in tensors_of(words).items()]))
    target.open()  # tracing a loader imports much of torch
