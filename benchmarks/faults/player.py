"""A sender or a receiver that checks every version, and can strike itself at a chosen line."""

import os
import sys
import threading
import time

import numpy as np
import torch

from benchmarks.hosts import enter
from crosscard import CrosscardError, Receiver, Sender, link, sync
from crosscard.sync.messages import Welcome

PATIENCE = 60.0
TRACED = os.path.dirname(sync.__file__), os.path.dirname(link.__file__)
PACKAGE = os.path.dirname(TRACED[0])
BASE = np.random.default_rng(0).integers(-(2**15), 2**15, (12, 20_000), dtype=np.int16)


def check(condition, problem):
    if not condition:
        raise AssertionError(problem)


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

    def open(self, role, address, stream, host, token, **options):
        if host:
            enter(host)
        self.stream, self.words[:] = stream, words_at(0)
        if role == "sender":
            self.end = Sender(address, timeout=PATIENCE / 2, token=token, **options)
        else:
            self.end = Receiver(address, self.weights, PATIENCE / 2, token=token)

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
            if not frame.f_code.co_filename.startswith(TRACED):
                return None
            known = known or frame.f_code.co_name == "check_alive" or frame.f_locals.get("kind") is Welcome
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
                struck.append(f"{os.path.relpath(place[0], PACKAGE)}:{place[1]}")
                if delay:
                    threading.Timer(delay, strike, struck).start()
                else:
                    strike(struck[0])

        self.trace(on_line)
        outcome = self.sync()
        sys.settrace(None)
        on_line(point, (f"{PACKAGE}/between syncs", 0))
        return outcome if "error" in outcome else self.sync_until_error()

    def serve(self):
        torch.set_num_threads(1)
        while (request := self.pipe.recv()) is not None:
            self.pipe.send(getattr(self, request[0])(**request[1]))
