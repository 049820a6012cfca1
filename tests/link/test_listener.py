"""A listener: whom it keeps waiting for whom, and its socket file when something else tidies that away."""

import os
import shutil
import stat

import pytest

from crosscard import PeerLostError, Sender, UsageError
from crosscard.link import lobby
from crosscard.link.address import Address
from crosscard.link.dialer import authenticate, reach
from crosscard.link.listener import Listener
from crosscard.link.waiting import Waiter
from crosscard.sync.messages import Ready, Release
from tests.ports import free_port
from tests.sync.pairs import Pair, assert_same, model
from tests.sync.wire import connect

PATIENCE = Waiter(20)


@pytest.fixture(params=["path", "tcp"])
def where(request, address):
    return Address.parse(address if request.param == "path" else f"tcp://127.0.0.1:{free_port()}", "secret")


@pytest.fixture
def listener(where):
    listener = Listener(where)
    yield listener
    listener.close()


def arrive(listener, message):
    channel = authenticate(listener.address, reach(listener.address, PATIENCE), PATIENCE)
    channel.send(message)
    seen = []
    PATIENCE.until(lambda: listener.take(type(message), seen.append) or message in seen, "the arrival")
    return channel


def test_each_owner_takes_its_oldest_and_leaves_the_rest(listener):
    channels = [arrive(listener, message) for message in (Release(0), Release(1), Ready(), Release(2), Release(3))]
    channels[0].close()
    taken = [listener.take(Release, lambda message: message.slot > 1), listener.take(Release), listener.take(Ready)]
    assert [message for _, message in taken] == [Release(2), Release(1), Ready()]
    assert listener.take(Ready) is listener.take_departed(Release, bool) is None
    listener.close()
    with pytest.raises(PeerLostError, match="closed the connection"):
        channels[4].next("")
    taken[0][0].send(Ready())  # one that was taken outlives the listener
    assert channels[3].next("") == Ready()
    for channel in channels + [channel for channel, _ in taken]:
        channel.close()


def test_one_that_died_while_it_waited_is_reported_once(listener):
    arrive(listener, Ready()).socket.close()
    assert listener.take(Ready) is None
    assert "died or was cut off" in str(PATIENCE.until(lambda: listener.take_departed(Ready, bool), "")[0].loss())
    assert listener.take_departed(Ready, bool) is None


def test_silent_connections_hold_nobody_up_and_are_bounded(listener, monkeypatch):
    monkeypatch.setattr(lobby, "MAX_HANDSHAKES", 4)
    silent = [connect(listener.address.text) for _ in range(8)]
    arrive(listener, Ready()).close()
    PATIENCE.until(lambda: all(channel.hung_up() for channel in silent[:4]), "the oldest to be dropped")
    assert not silent[-1].hung_up()
    for channel in silent:
        channel.close()


def test_a_silent_connection_is_dropped_at_its_deadline(address, monkeypatch):
    monkeypatch.setattr(lobby, "HANDSHAKE_SECONDS", 0.01)
    monkeypatch.setattr(lobby, "_SWEEP_SECONDS", 0.01)
    with Sender(address):
        channel = connect(address)
        with pytest.raises(PeerLostError, match="had not introduced itself"):
            channel.next("")
        channel.close()


def test_the_queue_is_bounded(listener, monkeypatch):
    monkeypatch.setattr(lobby, "MAX_WAITING", 2)
    channels = [arrive(listener, Release(slot)) for slot in range(3)]
    with pytest.raises(PeerLostError, match="More than 2 peers were waiting"):
        channels[0].next("")
    for channel in channels:
        channel.close()


def test_a_listener_that_is_dropped_frees_its_address_at_once(where):
    for _ in range(20):
        channel = arrive(Listener(where), Ready())
        assert channel.hung_up()
        channel.close()


def test_a_deleted_socket_file_is_bound_again(address):
    held = model(seed=50)
    with Pair(address, held) as pair:
        os.unlink(address)
        pair.sync(model())
        os.unlink(address)
        pair.sync(model())  # with no receiver missing, for one that may join
        assert stat.S_IMODE(os.stat(address).st_mode) == 0o600
    assert_same(model(), held)
    assert not os.path.exists(address)


def test_a_deleted_folder_matters_only_once_a_receiver_is_needed(address):
    with Pair(address, model()) as pair:
        pair.sync(model())
        shutil.rmtree(os.path.dirname(address))
        pair.sync(model())
        pair.sender.disconnect()
        with pytest.raises(UsageError, match=r"socket file was deleted.*Create its folder"):
            pair.sender.send(model())
        os.mkdir(os.path.dirname(address))
        assert pair.sync(model()).version == 3


def test_an_address_that_another_sender_took_stays_with_it(address):
    with Sender(address, timeout=2) as first:
        os.unlink(address)
        with Pair(address, model()) as pair:
            with pytest.raises(UsageError, match=r"deleted or replaced.*Another sender"):
                first.send(model())
            first.close()
            assert pair.sync(model()).version == 1
