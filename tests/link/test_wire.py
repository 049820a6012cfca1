"""What the network between two hosts can learn and do: on loopback, and as root between two network namespaces."""

import contextlib
import itertools
import os
import random
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.hosts import ADDRESSES, INTERFACE, enter, two_hosts
from crosscard import CrosscardError, ProtocolError, Receiver, Sender, UsageError
from crosscard.link.channel import Channel
from crosscard.link.messages import PROTOCOL, Failure
from crosscard.link.waiting import Waiter
from crosscard.sync.transport import tls
from crosscard.sync.transport.bridge import PATTERN_BYTES
from tests.link.relay import EDITS, Fault, Relay
from tests.ports import free_port
from tests.sync.pairs import assert_same, noise, nudge, raw
from tests.sync.wire import header

TOKEN, NAME = "a-token-that-must-not-travel", "a.name.that.must.not.travel"
AS_ROOT = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="only root can make network namespaces")]
NAMESPACES = pytest.param("namespaces", marks=AS_ROOT)
_ALL_PACKETS, _SO_RCVBUFFORCE, _PACKET_STATISTICS = 3, 33, (263, 6)


def weights(seed):
    return {NAME: noise((300_000,), seed=seed)}


class Hosts:
    """`here` and `there` run calls on the sender's host and on the receiver's."""

    def __init__(self, stack, prefixes):
        self.stack, self.target = stack, (ADDRESSES[0] if prefixes else "127.0.0.1", free_port())
        self.address = "tcp://{}:{}".format(*self.target)
        self.here, self.there = (
            stack.enter_context(ThreadPoolExecutor(2, initializer=enter if host else None, initargs=[host]))
            for host in prefixes or [None, None]
        )

    def keep(self, host, make, *arguments, **options):
        made = host.submit(make, *arguments, **options).result(60)
        return self.stack.enter_context(contextlib.closing(made))

    def sync(self, sender, sent, receiver):
        """Each side's error, or None."""
        receiving, sending = self.there.submit(receiver.receive), self.here.submit(sender.send, sent)
        return [sending.exception(60), receiving.exception(60)]


@pytest.fixture(params=["loopback", NAMESPACES])
def hosts(request, monkeypatch):
    monkeypatch.setattr(tls, "LANES", 2)
    if request.param == "loopback":
        request.getfixturevalue("elsewhere")
    with contextlib.ExitStack() as stack:
        yield Hosts(stack, stack.enter_context(two_hosts()) if request.param == "namespaces" else None)


def leaks(hosts, recording, through=None, **options):
    """Run a dense sync and a delta, and name what `recording()` then holds in clear."""
    sent, held = weights(1), weights(2)
    sender = hosts.keep(hosts.here, Sender, hosts.address, delta=True, token=TOKEN, **options)
    receiver = hosts.keep(hosts.there, Receiver, through or hosts.address, held, token=TOKEN)
    first = raw(sent[NAME]).numpy().tobytes()
    for _ in range(2):
        assert hosts.sync(sender, sent, receiver) == [None, None]
        assert_same(sent, held)
        nudge(sent, 0.01)
    receiver.close()
    sender.close()
    recorded = recording()
    assert len(recorded) > PATTERN_BYTES + len(first)
    secrets = {"token": [TOKEN.encode()], "name": [NAME.encode()], "key": [b"PRIVATE KEY", b"CERTIFICATE"]}
    secrets["weights"] = [first[start : start + 12] for start in range(0, len(first), 8192)]
    return [what for what, parts in secrets.items() if any(part in recorded for part in parts)]


def test_one_port_carries_a_whole_run_and_nothing_in_clear(hosts):
    relay = hosts.keep(hosts.here, Relay, hosts.target)
    assert leaks(hosts, lambda: b"".join(relay.carried.values()), relay.address) == []


@pytest.mark.parametrize("hosts", [NAMESPACES], indirect=True)
@pytest.mark.parametrize(("transport", "expected"), [("auto", []), ("gloo", ["weights"])])
def test_every_packet_of_a_run(hosts, transport, expected):
    """gloo shows that the recording would see a leak."""
    tap = hosts.keep(hosts.here, socket.socket, socket.AF_PACKET, socket.SOCK_DGRAM)
    tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 256 << 20)
    tap.bind((INTERFACE, _ALL_PACKETS))
    tap.setblocking(False)
    packets = []

    def recording():
        with contextlib.suppress(BlockingIOError):
            while True:
                packets.append(tap.recv(1 << 18))
        assert struct.unpack("II", tap.getsockopt(*_PACKET_STATISTICS, 8))[1] == 0, "the tap dropped packets"
        return b"".join(packets)

    assert leaks(hosts, recording, transport=transport) == expected
    tcp = [struct.unpack_from("!HH", each, 20) for each in packets if each[0] == 0x45 and each[9] == socket.IPPROTO_TCP]
    assert all(hosts.target[1] in ports for ports in tcp) == (transport == "auto")


def spoil(hosts, fault, timeout):
    """The errors of the first of two syncs to fail, and the length of each stream after one that did not."""
    versions, held = [weights(seed) for seed in range(3)], weights(0)
    with contextlib.ExitStack() as stack:
        outer, hosts.stack, lengths = hosts.stack, stack, {}
        stack.callback(setattr, hosts, "stack", outer)
        relay = hosts.keep(hosts.here, Relay, hosts.target, fault)
        sender = hosts.keep(hosts.here, Sender, hosts.address, timeout=timeout, delta=False, token=TOKEN)
        receiver = hosts.keep(hosts.there, Receiver, relay.address, held, timeout, token=TOKEN)
        for before, sent in itertools.pairwise(versions):
            errors = hosts.sync(sender, sent, receiver)
            assert all(isinstance(error, CrosscardError | None) for error in errors), errors
            if errors[1] is None:
                assert_same(sent, held)
            elif not torch.equal(raw(held[NAME]), raw(before[NAME])):  # the weights are one frame, so whole or old
                assert errors[1].weights_touched
                assert_same(sent, held)
            if any(errors):
                break
            lengths = lengths or {stream: len(data) for stream, data in relay.carried.items()}
        assert relay.struck == (fault is not None)
    return errors, lengths


@pytest.mark.parametrize(
    "fault",
    [
        *(Fault((1, "sender"), PATTERN_BYTES // 2 + 100_000, edit) for edit in ("flip", "drop", "replay")),
        Fault((0, "sender"), 1500, "flip"),
        Fault((0, "receiver"), 1250, "replay"),
    ],
    ids=str,
)
def test_a_spoilt_byte_is_named_on_both_sides(hosts, fault):
    for error in spoil(hosts, fault, timeout=20)[0]:
        assert isinstance(error, ProtocolError) and "changed, lost or repeated on the way" in str(error)


@pytest.mark.parametrize("hosts", [NAMESPACES], indirect=True)
@pytest.mark.parametrize("edit", EDITS)
def test_a_byte_spoilt_anywhere_is_an_error_and_no_wrong_weight(hosts, edit):
    errors, lengths = spoil(hosts, None, timeout=20)
    assert errors == [None, None]
    pick = random.Random(edit)
    for stream, length in sorted(lengths.items()):
        for offset in pick.sample(range(1, length), 4):
            assert any(spoil(hosts, Fault(stream, offset, edit), timeout=1.5)[0]), (stream, offset)


def test_a_recorded_run_cannot_be_played_to_a_receiver(hosts):
    relay = hosts.keep(hosts.here, Relay, hosts.target)
    leaks(hosts, lambda: b"".join(relay.carried.values()), relay.address)
    held = weights(3)
    listening = hosts.keep(hosts.here, socket.create_server, hosts.target)
    receiving = hosts.there.submit(hosts.keep(hosts.there, Receiver, hosts.address, held, token=TOKEN).receive)
    with listening.accept()[0] as player:
        player.sendall(relay.carried[0, "sender"])
        with pytest.raises(ProtocolError, match="changed, lost or repeated"):
            receiving.result(60)
    assert_same(weights(3), held)


def test_another_token_is_named_on_both_sides(hosts, caplog):
    held = weights(2)
    sender = hosts.keep(hosts.here, Sender, hosts.address, token=TOKEN)
    sending = hosts.here.submit(sender.send, weights(1))
    with pytest.raises(ProtocolError, match=r"has another token\. Set the same CROSSCARD_TOKEN"):
        hosts.there.submit(hosts.keep(hosts.there, Receiver, hosts.address, held, token="other").receive).result(60)
    Waiter(30).until(lambda: "has another token" in caplog.text, "the sender's warning")
    sender.interrupt(stop := UsageError("still waiting"))
    assert sending.exception(60) is stop
    assert_same(weights(2), held)


def test_an_older_peer_hears_the_version_in_clear_and_is_named(hosts, caplog):
    """Releases before TLS read and write this header first, on either side."""
    words = f"speaks protocol version 3, and this process version {PROTOCOL}"
    sender = hosts.keep(hosts.here, Sender, hosts.address, token=TOKEN)
    older = hosts.keep(hosts.there, socket.create_connection, hosts.target, 30)
    assert older.recv(4) == header(0)[:4]
    older.send(header(0, protocol=3))
    Waiter(30).until(lambda: words in caplog.text, "the sender's warning")
    sender.close()

    listening = hosts.keep(hosts.here, socket.create_server, hosts.target)
    receiving = hosts.there.submit(hosts.keep(hosts.there, Receiver, hosts.address, weights(2), token=TOKEN).receive)
    with contextlib.closing(Channel(listening.accept()[0], "the receiver", Waiter(30))) as older:
        older.socket.send(header(0, protocol=3))
        with pytest.raises(ProtocolError, match=words):
            receiving.result(60)
        with pytest.raises(ProtocolError, match=words):
            older.next("")
        assert isinstance(older.close_reason, Failure)
