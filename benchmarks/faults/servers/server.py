"""A server that is always in the middle of responses, each of which reads all its weights at several steps.

Its agent and its worker are crosscard's. Only the engine is a stand-in.
"""

import contextlib
import logging
import os
import queue
import threading
import time
import traceback
from concurrent.futures import Future
from functools import partial
from multiprocessing.connection import Listener

import msgspec
import torch

from benchmarks.faults.player import PATIENCE
from benchmarks.faults.servers.victim import SILENCE, Victim
from benchmarks.faults.servers.weights import step_of, tensors_of, words_at
from crosscard.model.target import ModelTarget
from crosscard.protocol import OpenCall
from crosscard.server import engine, worker
from crosscard.server.agent import Agent

_STEPS_IN_A_RESPONSE = 4
_STEP_SECONDS, _DRAINING_STEP_SECONDS = 0.05, 0.001


class Model(torch.nn.ParameterDict):
    """It is its own `Loader`."""

    obstacle, holds_last_shard = None, True

    def __init__(self, words):
        super().__init__({name: torch.nn.Parameter(each, False) for name, each in tensors_of(words).items()})

    def load_weights(self, tensors):
        for name, tensor in tensors:
            self[name].data.copy_(tensor)

    reload = load_weights

    def as_created(self):
        return torch.no_grad()


def target_of(words):
    model = Model(words)
    return ModelTarget(model, torch.device("cpu"), model)


class Worker(worker.Worker):
    def __init__(self, words, follow):
        super().__init__(target_of(words))
        self._follow = follow

    def attempt(self, action):
        self._follow()  # the staging thread comes through here too
        return super().attempt(action)


class Followed(Agent):
    def answer(self, *arguments):
        self.engine.follow()
        return super().answer(*arguments)


class Engine(engine.Engine):
    """Takes calls between steps. `promised` is the last step that a living trainer's `send` has returned from."""

    def __init__(self, follow, responses, promised, sabotage):
        self.follow, self._responses, self._promised, self._sabotage = follow, responses, promised, sabotage
        self.words, self._calls = words_at(0).copy(), queue.SimpleQueue()
        self.worker, self.agent = Worker(self.words, follow), Followed(self, logging.getLogger("server"))
        self._paused, self._running, self._drains, self._label = False, [], [], engine.NO_VERSION
        self.agent.attend("unused.sock")

    def loop(self):
        while True:
            with contextlib.suppress(queue.Empty):
                call = self._calls.get(timeout=_DRAINING_STEP_SECONDS if self._drains else _STEP_SECONDS)
                self.follow()
                call()
            self._step()
            while self._drains and not (self._paused and self._running):
                self._drains.pop(0).set_result(None)

    def run(self, work):
        done = Future()

        def attempt():
            try:
                done.set_result(work())
            except Exception as error:
                done.set_exception(error)

        self._calls.put(attempt)
        return done.result(PATIENCE)

    def is_paused(self):
        return self._paused

    def pause(self, mode):
        self._paused = True
        self._drains.append(Future())
        return self._drains[-1]

    def clear_caches(self, mode):
        return True

    def call_workers(self, call):
        return [self.worker.answer(call)]

    def publish(self, label):
        if self._sabotage != "stamp" or self._label == engine.NO_VERSION:
            self._label = label

    def resume(self):
        self._paused = False

    def hang_up(self):
        self.worker.close()

    def lose_version(self):
        self.worker.lose_version()
        self.agent.watch(after=True)

    def look(self):
        return {"step": step_of(self.words), "paused": self._paused, "torn": self.worker.target.torn}

    def _step(self):
        self._admit()
        if self._running:
            step = step_of(self.words)
            for response in self._running:
                response.append((step, self._label))
            if len(self._running[0]) == _STEPS_IN_A_RESPONSE:
                read = set(self._running.pop(0))
                steps = {step for step, _ in read}
                self._responses["mixed" if len(steps) > 1 or None in steps else "whole"].value += 1
                self._responses["false stamp"].value += any(
                    label not in (str(step), engine.NO_VERSION) for step, label in read
                )

    def _admit(self):
        """As the gate would."""
        promised, status = self._promised.value, self.agent.status
        runs_torn = self._sabotage == "refusal" and not status.is_fit
        if not runs_torn and (self._paused or (status.behind and self._sabotage != "gate")):
            return
        self._running.append([])
        self._responses["stale"].value += (step_of(self.words) or 0) < min(promised, self._promised.value)


class Server(Victim):
    marks = {  # noqa: RUF012
        ("worker.py", "connect", "call"): ["connecting"],
        ("subscriber.py", "stage", "call"): ["staging"],
        ("subscriber.py", "stage", "return"): ["staged"],
        ("subscriber.py", "receive", "call"): ["committing"],
        ("subscriber.py", "receive", "return"): ["resuming"],
    }

    def __init__(self, pipe, blows, responses, promised, regained):
        super().__init__(pipe, blows)
        self.responses, self.promised, self.regained = responses, promised, regained

    def open(self, path, number, sabotage):
        logging.disable()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        self._regained = self.regained[number]
        self._engine = Engine(self.follow, self.responses[number], self.promised, sabotage)
        for run in self._engine.loop, partial(self._listen, Listener(path, backlog=1024)):
            threading.Thread(target=self._or_die, args=(run,), daemon=True).start()

    def call(self, name):
        """For the arena, which so learns that the engine is not stuck."""
        return self._engine.run(getattr(self._engine, name))

    def lose_version(self):
        """It gives no answer, as the fault may strike first, but raises a flag once it holds a version again."""

        def wait():
            self.call("lose_version")
            while self._engine.agent.version is None or self._engine.is_paused():
                time.sleep(0.002)
            self._regained.value = 1

        threading.Thread(target=wait, daemon=True).start()
        return SILENCE

    def _or_die(self, run):
        try:
            run()
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def _listen(self, listener):
        """A request to a connection, each on a thread of its own. As over HTTP, one may overtake another."""
        while True:
            threading.Thread(target=self._take, args=(listener.accept(),), daemon=True).start()

    def _take(self, connection):
        with connection, contextlib.suppress(EOFError, OSError):
            answer = self._engine.agent.answer(msgspec.convert(connection.recv(), OpenCall))
            connection.send(msgspec.to_builtins(answer))
