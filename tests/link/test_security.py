"""Who may attach to a sync. Every socket here is the test's own, on loopback."""

import contextlib
import fcntl
import os
import socket
import ssl
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from crosscard import DeadlineError, ProtocolError, Receiver, Sender, UsageError
from crosscard.link.address import HANDSHAKE_MESSAGE, Address
from crosscard.link.channel import Channel
from crosscard.link.dialer import authenticate
from crosscard.link.identity import context_of, random_identity
from crosscard.link.listener import Listener
from crosscard.link.messages import Admit, Failure, Lane, StartTls
from crosscard.link.tls import make_context
from crosscard.link.waiting import Waiter
from crosscard.sync.transport.ring import create_ring
from tests.ports import free_port
from tests.sync.pairs import Pair, assert_same, model
from tests.sync.wire import HandSender, connect, header, hello

OTHER_USER = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")

# The child changes user once it is running, as the interpreter may be in a folder that only root can read.
OTHER = f"""
import array, os, socket, sys
os.setuid({OTHER_USER})
sock = socket.socket(socket.AF_UNIX)
sock.settimeout(60)
try:
    getattr(sock, sys.argv[1])(sys.argv[2])
except PermissionError:
    sys.exit(print("denied"))
if sys.argv[1] == "bind":
    sock.listen()
print("ready", flush=True)
if sys.argv[1] == "bind":
    sock = sock.accept()[0]
print(socket.recv_fds(sock, 4096, 1)[:2])
"""


def other_user(verb, address):
    os.chmod(os.path.dirname(address), 0o777)
    return subprocess.Popen([sys.executable, "-S", "-c", OTHER, verb, address], stdout=subprocess.PIPE, text=True)


@pytest.fixture
def tcp(monkeypatch):
    monkeypatch.delenv("CROSSCARD_TOKEN", raising=False)
    return f"tcp://127.0.0.1:{free_port()}"


def test_the_socket_is_private_under_any_umask(address):
    before = os.umask(0)
    try:
        with Sender(address):
            assert stat.S_IMODE(os.stat(address).st_mode) == 0o600
    finally:
        os.umask(before)
    assert os.listdir(os.path.dirname(address)) == []


def test_the_ring_has_no_name_and_a_fixed_size():
    with open(create_ring(), "r+b") as ring:
        assert os.fstat(ring.fileno()).st_nlink == 0
        assert fcntl.fcntl(ring, fcntl.F_GETFD) & fcntl.FD_CLOEXEC
        with pytest.raises(PermissionError):
            ring.truncate(0)


@as_root
def test_another_user_cannot_attach_even_to_a_socket_made_public(address, caplog):
    with Pair(address, model()) as pair:
        assert other_user("connect", address).communicate(timeout=60)[0] == "denied\n"
        os.chmod(address, 0o666)
        other = other_user("connect", address)
        assert other.stdout.readline() == "ready\n"
        assert len(pair.sync(model()).paths) == 1
        with other:
            heard = other.stdout.read()  # `communicate` would miss what `readline` has buffered
    assert f"user {OTHER_USER}" in heard and heard.endswith(", [])\n")  # a reason, and no ring
    assert f"user {OTHER_USER}" in caplog.text


@as_root
def test_a_receiver_takes_nothing_from_another_user(address):
    other = other_user("bind", address)
    assert other.stdout.readline() == "ready\n"
    with Receiver(address, model()) as receiver, pytest.raises(ProtocolError, match=f"user {OTHER_USER}"):
        receiver.receive()
    assert "embed" not in other.communicate(timeout=60)[0]


def test_a_network_needs_a_named_interface_and_a_token(tcp):
    for host in "0.0.0.0", "[::]", "[::ffff:0.0.0.0]", "0":
        with pytest.raises(UsageError, match="every interface"):
            Address.parse(f"tcp://{host}:5000", "secret")
    for token in None, "", " \n":
        with pytest.raises(UsageError, match="needs a shared token"):
            Address.parse("tcp://192.0.2.1:5000", token)
    assert "secret" not in repr(Address.parse(tcp, "secret"))


def test_the_token_admits_a_remote_receiver(tcp, elsewhere, monkeypatch):
    monkeypatch.setenv("CROSSCARD_TOKEN", "secret\r\n")
    held = model(seed=50)
    with Sender(tcp, token="secret") as sender, Receiver(tcp, held) as receiver, ThreadPoolExecutor(1) as threads:
        threads.submit(receiver.receive)
        assert sender.send(model()).paths[0].startswith("tls")
        # Only keepalives can tell an idle receiver that the sender's host has gone.
        assert receiver._connection.channel.socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert_same(model(), held)


@pytest.mark.parametrize(("ours", "theirs"), [("secret", "other"), ("secret", ""), ("", "secret"), ("", "")])
def test_a_remote_receiver_without_the_token_is_refused(tcp, elsewhere, ours, theirs):
    held = model(seed=50)
    with Sender(tcp, token=ours) as sender, ThreadPoolExecutor(1) as threads:
        sending = threads.submit(sender.send, model())
        with Receiver(tcp, held, token=theirs) as receiver, pytest.raises(ProtocolError, match="CROSSCARD_TOKEN"):
            receiver.receive()
        sender.interrupt(stop := UsageError("still waiting"))
        assert sending.exception(60) is stop
    assert_same(model(seed=50), held)


@pytest.mark.parametrize(
    ("newest", "words"),
    [(ssl.TLSVersion.TLSv1_3, "did not return a certificate"), (ssl.TLSVersion.TLSv1_2, "protocol")],
)
def test_a_receiver_refuses_a_sender_that_cannot_prove_the_token(tcp, newest, words):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode, context.maximum_version = False, ssl.CERT_NONE, newest
    with socket.create_server(Address.parse(tcp, None).target) as listening, ThreadPoolExecutor(1) as threads:
        dialling = threads.submit(authenticate, Address.parse(tcp, "secret"), connect(tcp).socket, Waiter(30))
        channel = Channel(listening.accept()[0], "the receiver", Waiter(30))
        channel.send(StartTls())
        channel.expect(StartTls, "")
        channel.start_tls(context)
        with pytest.raises(ProtocolError):
            channel.next("")
        with pytest.raises(ProtocolError, match=words):
            dialling.result(60)
        channel.close()


def test_a_sender_refuses_a_receiver_that_trusts_anyone_and_shows_it_no_certificate(tcp, caplog):
    context = make_context(random_identity(), server_side=True)
    context.verify_mode = ssl.CERT_NONE
    with Sender(tcp, token="secret"):
        channel = connect(tcp)
        channel.expect(StartTls, "")
        channel.send(StartTls())
        channel.start_tls(context)
        with pytest.raises(ProtocolError, match="another token"):
            channel.next("")
        channel.close()
    assert "another token" in caplog.text


def test_a_ticket_admits_one_lane_and_only_for_a_while(tcp):
    def knock(ticket):
        channel = connect(tcp)
        channel.expect(StartTls, "")
        channel.send(Lane(ticket))
        return stack.enter_context(contextlib.closing(channel))

    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(contextlib.closing(Listener(Address.parse(tcp, "secret"))))
        with listener.tickets(2) as (used, unused):
            knock(used)
            Waiter(30).until(lambda: listener.take(Lane), "the lane")[0].close()
            with pytest.raises(ProtocolError, match="unknown or used"):
                knock(used).next("")
        with pytest.raises(ProtocolError, match="unknown or used"):
            knock(unused).next("")


def test_strangers_cannot_end_a_run(tcp, caplog):
    with Pair(tcp, model(), token="secret") as pair:
        strangers = [connect(tcp) for _ in range(6)]
        strangers[0].socket.send(b"GET / HTTP/1.1\r\n\r\n")
        strangers[1].socket.send(header(HANDSHAKE_MESSAGE + 1))
        strangers[2].socket.send(header(0, protocol=99))
        strangers[3].send(Failure("UsageError", "\x1b[2J"))
        strangers[4].send(Lane(b"a guess"))
        strangers[5].send(hello())
        assert len(pair.sync(model()).paths) == 1
        Waiter(30).until(lambda: all(stranger.hung_up() for stranger in strangers), "the refusals")
    for stranger in strangers:
        stranger.close()
    assert caplog.text.count("Refused a connection") == len(strangers)
    assert "\x1b[2J" not in caplog.text


def test_with_no_token_tcp_admits_nobody_who_stays_on_it(tcp):
    with Sender(tcp, timeout=1) as sender, ThreadPoolExecutor(1) as threads:
        channel = connect(tcp)
        sending = threads.submit(sender.send, model())
        channel.expect(StartTls, "")
        channel.send(StartTls())
        channel.start_tls(context_of("", server_side=True))
        channel.expect(Admit, "")
        channel.send(hello())
        with pytest.raises(DeadlineError, match=r"0 came, and one was refused .*own user"):
            sending.result(60)
        channel.close()


def test_a_peers_text_cannot_act_on_a_terminal(address):
    with HandSender(address, model()) as hand:
        hand.accept().send(Failure("UsageError", "\x1b]0;title\x07"))
        assert str(hand.error()).endswith(r"\x1b]0;title\x07 (finding: bad-usage)")


@pytest.mark.parametrize("transport", ["shm", "tls", "gloo"])
def test_a_socket_path_opens_no_port_beyond_loopback(address, transport):
    def listening():
        return {each.laddr for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_LISTEN}

    before = listening()
    with Pair(address, model(), transport=transport) as pair:
        pair.sync(model())
        assert {opened.ip for opened in listening() - before} == ({"127.0.0.1"} if transport == "gloo" else set())
