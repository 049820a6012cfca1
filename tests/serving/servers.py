"""A server that is not vLLM, with its one worker in this process."""

import contextlib
import socket
import threading

import msgspec
import torch

from crosscard import PeerLostError
from crosscard.model.target import ModelTarget
from crosscard.protocol import reported_error
from crosscard.server.worker import WorkerReceiver
from crosscard.trainer.client import ServerSync
from crosscard.trainer.steps import CommitInSteps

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


class Server(CommitInSteps):
    """A `ServerControl`. `before` holds what to do ahead of a request, by its name."""

    workers = 1
    fallback = None
    commits_by_socket = False

    def __init__(self, url):
        super().__init__(self)
        self.url, self.status, self.calls = url, self, []
        self._start()

    def holds(self, number):
        return all(torch.equal(self.model[name], tensor) for name, tensor in version(number).items())

    def kill(self):
        self._down = True
        self._thawed.set()
        with contextlib.suppress(AttributeError, OSError):  # with no last words
            self.receiver._receiver._connection.channel.socket.shutdown(socket.SHUT_RDWR)
        self.receiver.close()

    def freeze(self):
        self._thawed.clear()
        self.receiver._stager.close()

    def restart(self):
        self.kill()
        self._start()

    def refuse(self):
        raise PeerLostError(f"{self.url} is down")

    def wait_until_healthy(self, seconds):
        self._request("health")

    def probe(self):
        self._request("probe")

    def inspect(self, pause):
        self._request("inspect")

    def prepare(self, request, timeout):
        self._request("prepare", lambda: self.receiver.prepare(msgspec.structs.asdict(request)))

    def is_paused(self):
        self._request("is_paused")
        return self.paused

    def is_fit_to_run(self):
        return not self.receiver.unfit

    def pause(self, mode):
        self._request("pause")
        self.paused = True

    def clear_caches(self):
        self._request("clear_caches")

    def update(self, timeout):
        self._request("update", self.receiver.receive)
        return [self]

    def is_resumable(self):
        self.calls.append("is_resumable")
        return True

    def resume(self, timeout=None):
        self._request("resume")
        self.paused = self.receiver.unfit

    def _start(self):
        self.model, self.before, self.paused = Model(), {}, False
        self.receiver = WorkerReceiver(ModelTarget(self.model, torch.device("cpu"), self.model), "unused.sock")
        self._down, self._thawed = False, threading.Event()
        self._thawed.set()

    def _request(self, name, action=None):
        receiver = self.receiver
        self.calls.append(name)
        self.before.get(name, lambda: None)()
        if not self._thawed.wait(60) or self._down or receiver is not self.receiver:
            self.refuse()
        if action and (error := receiver.attempt(action)):
            raise reported_error(self.url, *error)


class Sync(ServerSync):
    def _control(self, url, timeout):
        return Server(url)
