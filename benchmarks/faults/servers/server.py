"""A server that is always in the middle of responses, each of which reads all its weights at several steps.

Its worker is crosscard's, and so is the commit that it takes over the socket: the one that runs in vLLM's engine.
"""

import contextlib
import logging
import os
import queue
import threading
import traceback
from concurrent.futures import Future
from functools import partial
from multiprocessing.connection import Listener
from types import SimpleNamespace

import torch

from benchmarks.faults.player import PATIENCE
from benchmarks.faults.servers.victim import Victim
from benchmarks.faults.servers.weights import step_of, tensors_of, words_at
from crosscard import CrosscardError
from crosscard.integrations.vllm.patches.commit import _Commit, _restore
from crosscard.model.target import ModelTarget
from crosscard.server.worker import WorkerReceiver
from crosscard.sync.messages import Resumed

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


class Worker(WorkerReceiver):
    def __init__(self, engine):
        super().__init__(target_of(engine.words), "unused.sock")
        self._engine = engine

    def attempt(self, action):
        self._engine.follow()  # the staging thread comes through here too
        return super().attempt(action)

    def status(self, action=None):
        error = action and self.attempt(action)
        return {"error": error, "torn": self.target.torn, "asleep": (), "fallback": self.target.fallback}

    def _pause(self, request):
        def answer(done):
            (status,) = done.result()
            if status["error"]:
                request.answer(CrosscardError(status["error"][1]))
            else:
                request.answer(Resumed(status["pause_seconds"], status["drain_seconds"], status["fallback"]))

        self._engine.submit(lambda: _Commit(self._engine, request.mode).done.add_done_callback(answer))


class Engine:
    """Takes calls between steps, under the names that vLLM's engine gives them."""

    vllm_config = SimpleNamespace(model_config=SimpleNamespace(multimodal_config=None))
    scheduler = SimpleNamespace(connector=None)

    def __init__(self, follow, responses, resumes_torn):
        self.follow, self._responses, self._resumes_torn = follow, responses, resumes_torn
        self.words, self.input_queue = words_at(0).copy(), queue.SimpleQueue()
        self.worker = Worker(self)
        self._paused, self._running, self._drains = False, [], []

    def run(self):
        while True:
            with contextlib.suppress(queue.Empty):
                _, call = self.input_queue.get(timeout=_DRAINING_STEP_SECONDS if self._drains else _STEP_SECONDS)
                self.follow()
                call()
            self._step()
            while self._drains and not (self._paused and self._running):
                self._drains.pop(0).set_result(None)

    def submit(self, call):
        self.input_queue.put((None, call))

    def is_scheduler_paused(self):
        return self._paused

    def pause_scheduler(self, mode, clear_cache=False):
        self._paused = True
        self._drains.append(Future())
        return self._drains[-1]

    def resume_scheduler(self):
        self._paused = self.worker.target.torn and not self._resumes_torn

    def reset_prefix_cache(self, **_):
        return True

    def collective_rpc(self, method):
        return [self.worker.status(self.worker.receive if method == "crosscard_update" else None)]

    def prepare(self, fields):
        return [self.worker.status(partial(self.worker.prepare, fields))]

    def restore(self):
        _restore(self)

    def hang_up(self):
        self.worker.close()

    def look(self):
        return {"step": step_of(self.words), "paused": self._paused, "torn": self.worker.target.torn}

    def _step(self):
        if not self._paused:
            self._running.append([])
        if self._running:
            step = step_of(self.words)
            for response in self._running:
                response.append(step)
            if len(self._running[0]) == _STEPS_IN_A_RESPONSE:
                read = set(self._running.pop(0))
                self._responses["mixed" if len(read) > 1 or None in read else "whole"].value += 1


class Server(Victim):
    marks = {  # noqa: RUF012
        ("worker.py", "prepare", "call"): ["connecting"],
        ("subscriber.py", "stage", "call"): ["staging"],
        ("subscriber.py", "stage", "return"): ["staged"],
        ("subscriber.py", "receive", "call"): ["committing"],
        ("subscriber.py", "receive", "return"): ["resuming"],
    }

    def __init__(self, pipe, blows, responses):
        super().__init__(pipe, blows)
        self.responses = responses

    def open(self, path, number, resumes_torn):
        logging.disable()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        self._engine = Engine(self.follow, self.responses[number], resumes_torn)
        for run in self._engine.run, partial(self._listen, Listener(path, backlog=1024)):
            threading.Thread(target=self._or_die, args=(run,), daemon=True).start()

    def call(self, name):
        """For the arena, which so learns that the engine is not stuck."""
        done = Future()
        self._engine.submit(lambda: done.set_result(getattr(self._engine, name)()))
        return done.result(PATIENCE)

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
        answer = Future()

        def call():
            result = getattr(self._engine, name)(*arguments)
            if isinstance(result, Future):
                result.add_done_callback(lambda _: answer.set_result(None))
            else:
                answer.set_result(result)

        with connection, contextlib.suppress(EOFError, OSError):
            name, *arguments = connection.recv()
            self._engine.submit(call)
            connection.send(answer.result(PATIENCE))
