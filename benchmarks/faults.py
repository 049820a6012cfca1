"""Kills or freezes a sender or a receiver at seeded random points of a sync, and checks what the others do.

    python benchmarks/faults.py --faults 500 --jobs 4

A point is a line of crosscard.sync that the sync runs, and half of the faults land a few milliseconds after it, so
also inside torch and gloo. Every survivor must raise a crosscard error in time, and then either exit with status 0 or
carry on with a restarted or thawed peer. Every version that a receiver reports is compared bit for bit.
"""

import argparse
import ctypes
import gc
import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path

import numpy as np
import torch

from crosscard import CrosscardError, Receiver, Sender, sync

KILL_BOUND = 5.0
FREEZE_SLACK = 2.0
PATIENCE = 60.0
SYNC_FOLDER = os.path.dirname(sync.__file__)
BASE = np.random.default_rng(0).integers(-(2**15), 2**15, (12, 20_000), dtype=np.int16)


def words_at(step):
    """Weights that carry their own step, so that a receiver can check them with the sender dead."""
    words = BASE.copy()
    words[:, 1 + step % 97 :: 97] = step
    words[:, 0] = step
    return words


class Player:
    """What runs in each child: a sender or a receiver, and the means of its own end."""

    def __init__(self, pipe):
        self.pipe, self.end, self.step = pipe, None, 0
        self.words = words_at(0)
        self.weights = {f"w{n}": torch.from_numpy(row).view(torch.bfloat16) for n, row in enumerate(self.words)}

    def open(self, role, address, stream, **options):
        self.stream, self.words[:] = stream, words_at(0)
        if role == "sender":
            self.end = Sender(address, timeout=PATIENCE / 2, **options)
        else:
            self.end = Receiver(address, self.weights, PATIENCE / 2)

    def set_timeout(self, seconds):
        """Short only around a freeze, so that a busy host does not fail the syncs before and after it."""
        self.end._waiter.timeout = seconds

    def close(self):
        self.end.close()

    def fork(self):
        """A child that outlives us, as a data loader's worker can."""
        if pid := os.fork():
            return pid
        time.sleep(PATIENCE)
        os._exit(0)

    def sync(self):
        before, started = self.words.copy(), time.monotonic()
        try:
            report = self.send() if isinstance(self.end, Sender) else self.end.receive()
        except CrosscardError as error:
            if isinstance(self.end, Receiver) and not error.weights_touched:
                check(np.array_equal(self.words, before), f"weights changed, though untouched by {error!r}")
            return {"error": type(error).__name__, "text": str(error), "started": started, "at": time.monotonic()}
        check(np.array_equal(self.words, words_at(int(self.words[0, 0]))), "a version is not exact")
        return {"mode": report.mode, "step": int(self.words[0, 0])}

    def send(self):
        self.step = self.step % 30_000 + 1
        self.words[:] = words_at(self.step)
        if not self.stream:
            return self.end.send(self.weights)
        stream = iter(list(self.weights.items())[::-1])  # out of order, so that each tensor takes a frame
        try:
            return self.end.send(stream, [(name, each.dtype, each.shape) for name, each in self.weights.items()])
        finally:
            check(next(stream, None) is None, "the stream was not run to its end")

    def sync_until_error(self):
        deadline = time.monotonic() + PATIENCE / 2
        while "error" not in (outcome := self.sync()):
            check(time.monotonic() < deadline, "no error came")
        return outcome

    def trace(self, on_line):
        """Report each line when it first runs. A receiver's count once it has said who it is."""
        seen, known = set(), isinstance(self.end, Sender)

        def tracer(frame, event, _):
            nonlocal known
            if not frame.f_code.co_filename.startswith(SYNC_FOLDER):
                return None
            known = known or frame.f_code.co_name in ("expect", "check_alive")
            if known and event == "line" and (place := (frame.f_code.co_filename, frame.f_lineno)) not in seen:
                seen.add(place)
                on_line(len(seen), place)
            return tracer

        sys.settrace(tracer)

    def count_lines(self):
        lines = []
        self.trace(lambda *line: lines.append(line))
        outcome = self.sync()
        sys.settrace(None)
        check("error" not in outcome, outcome)
        return len(lines)

    def suffer(self, number, point, delay):
        struck = []

        def strike(place):
            self.pipe.send({"struck": time.monotonic(), "place": place})
            os.kill(os.getpid(), number)

        def on_line(count, place):
            if count == point and not struck:
                struck.append(f"{os.path.relpath(place[0], SYNC_FOLDER)}:{place[1]}")
                if delay:
                    threading.Timer(delay, strike, struck).start()
                else:
                    strike(struck[0])

        self.trace(on_line)
        outcome = self.sync()
        sys.settrace(None)
        on_line(point, (f"{SYNC_FOLDER}/between syncs", 0))
        return outcome if "error" in outcome else self.sync_until_error()

    def serve(self):
        torch.set_num_threads(1)
        while (request := self.pipe.recv()) is not None:
            self.pipe.send(getattr(self, request[0])(**request[1]))


class Process:
    """A player, forked from this process so that torch is already loaded."""

    pipes = ()

    def __init__(self):
        self.pipe, theirs = Pipe()
        Process.pipes = [*(pipe for pipe in Process.pipes if not pipe.closed), self.pipe]
        self.pid = os.fork()
        if not self.pid:
            status = 0
            try:
                for pipe in Process.pipes:
                    pipe.close()
                player = Player(theirs)
                player.serve()
            except BaseException:
                traceback.print_exc()
                status = 1
            ctypes.pythonapi.Py_Exit(status)  # the interpreter's whole shutdown, without the parent's callers
        theirs.close()

    def tell(self, verb, **arguments):
        self.pipe.send((verb, arguments))

    def answer(self):
        check(self.pipe.poll(PATIENCE), f"process {self.pid} hangs")
        return self.pipe.recv()

    def ask(self, verb, **arguments):
        self.tell(verb, **arguments)
        return self.answer()

    def kill(self):
        if not self.pipe.closed:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            self.pipe.close()

    def status(self):
        """The exit status or signal, if it has ended and is not yet reaped."""
        ended = None if self.pipe.closed else os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return ended and ended.si_status

    def check_exit(self):
        deadline = time.monotonic() + PATIENCE / 3
        while not (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            check(time.monotonic() < deadline, f"process {self.pid} cannot exit")
            time.sleep(0.02)
        self.pipe.close()
        check(ended[1] == 0, f"a survivor exited with {os.waitstatus_to_exitcode(ended[1])}")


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
    def draw(cls, seed):
        pick = random.Random(seed)
        kind, receivers = pick.choice(["kill", "kill", "freeze"]), pick.choice([1, 2])
        return cls(
            seed=seed,
            kind=kind,
            transport=pick.choice(["shm", "gloo"]),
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
    def __init__(self, folder, timeout):
        self.address, self.timeout = f"{folder}/sync", timeout
        self.pool, self.orphans, self.lines = [], [], {}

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
                self.wait_for_connections(fault.receivers)
            if player is victim:
                player.tell("suffer", number=number, point=point, delay=fault.delay)
            else:
                player.tell("sync_until_error")
        blow = victim.answer()
        check("struck" in blow, f"an error came before the fault: {blow}")
        self.place, seconds = blow["place"], []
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

    def wait_for_connections(self, count):
        """A peer can only be missed once it has been met. The kernel lists the listener, and each connection to it."""
        deadline = time.monotonic() + PATIENCE
        while Path("/proc/net/unix").read_text().count(self.address) <= count:
            check(time.monotonic() < deadline, "the receivers did not connect")
            time.sleep(0.005)

    def clear(self, everyone):
        while self.orphans:
            os.kill(self.orphans.pop(), signal.SIGKILL)
        for player in self.pool if everyone else ():
            player.kill()


def check(condition, problem):
    if not condition:
        raise AssertionError(problem)


def run_here(seeds, timeout):
    gc.freeze()  # so that the children's collections leave the shared pages alone
    folder = tempfile.mkdtemp(prefix="cc-")  # a TemporaryDirectory would go with the first child that exits
    arena = Arena(folder, timeout)
    try:
        for fault in map(Fault.draw, seeds):
            arena.place, result = None, {}
            try:
                result["seconds"] = arena.run(fault)
            except (AssertionError, EOFError, OSError) as error:
                result["problem"], result["ended"] = repr(error), [player.status() for player in arena.pool]
            arena.clear(everyone="problem" in result)
            print(json.dumps({**vars(fault), "place": arena.place, **result}), flush=True)
    finally:
        arena.clear(everyone=True)
        shutil.rmtree(folder)


def summarise(results, timeout):
    summary = {"faults": len(results), "places": len({result["place"] for result in results}), "timeout": timeout}
    for key in "kind", "transport", "during", "then":
        summary[key] = Counter(result[key] for result in results)
    for kind in "kill", "freeze":
        if seconds := [each for result in results if result["kind"] == kind for each in result.get("seconds", ())]:
            summary[f"seconds_after_{kind}"] = {"median": statistics.median(seconds), "max": max(seconds)}
    return {**summary, "problems": [result for result in results if "problem" in result]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="the first fault's seed; each next one adds 1")
    parser.add_argument("--timeout", type=float, default=3, help="the deadline in a freeze, in seconds")
    parser.add_argument("--jobs", type=int, default=4, help="faults run at a time; they mostly wait")
    parser.add_argument("--job", type=int, help="run only this job's share, with a line of JSON for each fault")
    options = parser.parse_args()
    if options.job is not None:
        run_here(range(options.seed, options.seed + options.faults)[options.job :: options.jobs], options.timeout)
        return 0
    with tempfile.NamedTemporaryFile() as file, open(file.name, "a+") as lines:
        jobs = [
            subprocess.Popen([sys.executable, *sys.argv, f"--job={job}"], stdout=lines) for job in range(options.jobs)
        ]
        statuses = [job.wait() for job in jobs]
        lines.seek(0)
        summary = summarise([json.loads(line) for line in lines if line.startswith("{")], options.timeout)
    print(json.dumps(summary, indent=2))
    return int(any(statuses) or bool(summary["problems"]))


if __name__ == "__main__":
    sys.exit(main())
