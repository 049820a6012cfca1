"""A server that is not vLLM, with its agent and its one worker in this process."""

import asyncio
import contextlib
import logging
import socket
import threading

import msgspec
import torch

from crosscard import DeadlineError, PeerLostError
from crosscard.link.waiting import in_background
from crosscard.model.target import ModelTarget
from crosscard.server import engine, gate
from crosscard.server.agent import Agent
from crosscard.server.worker import Worker
from crosscard.trainer import server, sync

NAMES = [f"w{number}" for number in range(12)]  # more than the ring has slots


def version(number):
    """1.5 MiB, of which each version changes its own 1%."""
    weights = {name: torch.linspace(index, index + 1, 65536).bfloat16() for index, name in enumerate(NAMES)}
    for tensor in weights.values():
        tensor[number::100] = -1
    return weights


class Model(torch.nn.ParameterDict):
    obstacle, holds_last_shard = None, True

    def __init__(self):
        super().__init__({name: torch.zeros(65536, dtype=torch.bfloat16) for name in NAMES})

    def load_weights(self, tensors):
        for name, tensor in tensors:
            self[name].data.copy_(tensor)

    reload = load_weights

    def as_created(self):
        return torch.no_grad()


class Engine(engine.Engine):
    """One start of a server. `before` holds what to do ahead of a step, by its name, and `calls` those taken."""

    def __init__(self, worker):
        self.worker, self.agent = worker, Agent(self, logging.getLogger("server"))
        self.calls, self.before, self.paused, self.label, self.draining = [], {}, False, engine.NO_VERSION, None
        self.down, self.thawed, self._turn = False, threading.Event(), threading.RLock()
        self.thawed.set()
        self.agent.attend("unused.sock")

    def step(self, name):
        self.calls.append(name)
        self.before.get(name, lambda: None)()
        if not self.thawed.wait(60) or self.down:
            raise PeerLostError("The engine is down.")

    def run(self, work):
        with self._turn:
            return work()

    def is_paused(self):
        return self.paused

    def pause(self, mode):
        self.step("pause")
        self.paused = True
        return self.draining

    def clear_caches(self, mode):
        self.step("clear_caches")
        return True

    def call_workers(self, call):
        self.step(msgspec.msgpack.decode(call)["type"])
        return [self.worker.answer(call)]

    def publish(self, label):
        self.label = label

    def resume(self):
        self.step("resume")
        self.paused = False


class FrontEnd(gate.FrontEnd):
    def __init__(self, server):
        self._server = server

    async def ask_agents(self, call):
        return self._server.engine.agent.answer(call)

    def describe(self, status):
        return msgspec.structs.replace(status, model_name=self._server.url, context=128)

    async def generate(self, call):
        return self._server.generate(call)


class Server(server.Server):
    def __init__(self, url, timeout=60):
        super().__init__(url, timeout)
        self.front_end = FrontEnd(self)
        self._start()

    def __getattr__(self, name):
        if "engine" not in vars(self):
            raise AttributeError(name)
        return getattr(self.engine, name)

    def holds(self, number):
        return all(torch.equal(self.model[name], tensor) for name, tensor in version(number).items())

    def kill(self):
        self.engine.down = True
        self.thawed.set()
        with contextlib.suppress(AttributeError, OSError):  # with no last words
            self.worker._receiver._connection.channel.socket.shutdown(socket.SHUT_RDWR)
        self.agent.close()
        self.worker.close()

    def freeze(self):
        self.thawed.clear()
        self.worker._stager.close()

    def restart(self):
        self.kill()
        self._start()

    def refuse(self):
        raise PeerLostError(f"{self.url} is down")

    def _start(self):
        self.model = Model()
        self.engine = Engine(Worker(ModelTarget(self.model, torch.device("cpu"), self.model)))

    def _request(self, call, timeout):
        if self.down:
            self.refuse()
        answering = self.front_end.answer(msgspec.to_builtins(call))
        try:
            return msgspec.to_builtins(in_background(lambda: asyncio.run(answering)).result(timeout))
        except TimeoutError:
            raise DeadlineError(f"{self.url} did not answer") from None


class Sync(sync.Sync):
    def _server(self, url, timeout, api_key):
        return Server(url, timeout)
