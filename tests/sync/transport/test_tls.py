"""The processes and threads behind the tls transport."""

import signal
import sys

import psutil
import pytest

from crosscard import PeerLostError, ResourceError, Sender
from crosscard.sync.transport import lane_reader
from tests.sync.pairs import Pair, assert_same, model
from tests.sync.remote import Remote
from tests.waiting import wait_until


def readers(pid=None):
    children = psutil.Process(pid).children()
    return [child for child in children if running(child) and lane_reader.__name__ in child.cmdline()]


def running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_reader_that_dies_fails_one_sync_and_closing_ends_the_others(address):
    held, others = model(seed=50), set(readers())
    with Pair(address, held, transport="tls", delta=False) as pair:
        pair.sync(model(seed=9))
        for reader in set(readers()) - others:
            reader.kill()
        with pytest.raises(PeerLostError, match=r"which decrypts the frames .* has died"):
            pair.sync(model())
        assert_same(model(seed=9), held)
        pair.sync(model())
        assert set(readers()) - others
    assert_same(model(), held)
    assert set(readers()) <= others


def test_a_reader_that_cannot_start_is_named(address, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/python")
    with Pair(address, model(), transport="tls") as pair:
        with pytest.raises(PeerLostError, match="cannot start '/no/python'"):
            pair.sync(model())
        assert isinstance(pair.outcomes[0], ResourceError)


@pytest.mark.slow
def test_readers_end_with_a_receiver_that_is_killed(address):
    remote = Remote(address)
    with Sender(address, transport="tls") as sender:
        remote.ask("hold", layout="model")
        remote.tell("receive")
        sender.send(model())
        orphans = readers(remote.process.pid)
        remote.process.kill()
        assert orphans and remote.finish() == -signal.SIGKILL
        wait_until(lambda: not any(map(running, orphans)))
