"""A sync into a server that is not vLLM, built from `serving` alone."""

import pytest
import torch

from crosscard import MismatchError
from crosscard.serving.client import ServerSync
from crosscard.serving.control import reported_error
from crosscard.serving.target import ModelTarget
from crosscard.serving.worker import WorkerReceiver
from tests.serving.test_trace import WEIGHTS, Model, copy


class Server:
    """A `ServerControl` whose one worker is in this process."""

    workers = 1
    fallback = None

    def __init__(self, url):
        self.url, self.model, self.calls, self.status = url, Model(copy), [], self
        self.receiver = WorkerReceiver(ModelTarget(self.model, torch.device("cpu"), self.model), "unused.sock")

    def __getattr__(self, name):
        """The calls that need no more than a yes or a no."""
        return lambda *_: self.calls.append(name) or name == "is_resumable"

    def prepare(self, request, timeout):
        self._call(lambda: self.receiver.prepare({"replica": request.replica, "timeout": request.timeout}))

    def update(self, timeout):
        self.calls.append("update")
        self._call(self.receiver.receive)
        return [self]

    def _call(self, action):
        if error := self.receiver.attempt(action):
            raise reported_error(self.url, *error)


class Sync(ServerSync):
    def _control(self, url, timeout):
        return Server(url)


@pytest.fixture
def sync(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSCARD_ADDRESS", str(tmp_path / "sync"))
    with Sync("one, two", delta=True) as sync:
        yield sync
    for server in sync._servers:
        server.receiver.close()


def test_every_server_is_paused_written_and_resumed(sync):
    assert sync.send(WEIGHTS).mode == "dense"
    changed = {"w": WEIGHTS["w"].clone().index_fill_(0, torch.tensor(0), 9)}
    assert sync.send(changed).verified == "weights"
    for server in sync._servers:
        assert torch.equal(server.model.weight, changed["w"].bfloat16())
        assert server.calls[-6:] == ["is_paused", "pause", "clear_caches", "update", "is_resumable", "resume"]


def test_a_wrong_shape_is_refused_before_any_pause(sync):
    with pytest.raises(MismatchError, match="'w'"):
        sync.send({"w": torch.zeros(3, 3)})
    assert not any("pause" in server.calls for server in sync._servers)
