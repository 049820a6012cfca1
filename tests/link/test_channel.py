"""A channel under TLS keeps the ways of a plain one."""

import hashlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from crosscard import DeadlineError, MismatchError, PeerLostError, ProtocolError
from crosscard.link.channel import Channel
from crosscard.link.identity import _identity, context_of
from crosscard.link.messages import Admit, StartTls
from crosscard.link.waiting import Waiter


@pytest.fixture
def plain():
    ends = [Channel(sock, "the peer", Waiter(30)) for sock in socket.socketpair()]
    yield ends
    for end in ends:
        end.close()


@pytest.fixture
def ends(plain):
    for server_side, end in enumerate(plain):
        end.start_tls(context_of("secret", bool(server_side)))
    Waiter(30).until(lambda: [end.secure() for end in plain] == [True, True], "the handshake")
    return plain


def test_a_seed_gives_the_same_certificate_with_any_release_of_the_library():
    """Otherwise two hosts with one token would refuse each other."""
    assert hashlib.sha256(_identity(b"x" * 32).encode()).hexdigest().startswith("f924870f514c")


def test_threads_send_while_others_poll(ends):
    messages = [Admit(str(number) * (1 << number % 20)) for number in range(60)]

    def send(end):
        for message in messages:
            end.send(message)

    with ThreadPoolExecutor(4) as threads:
        sending = [threads.submit(send, end) for end in ends]
        heard = [threads.submit(lambda end: [end.next("") for _ in messages], end) for end in ends]
        assert [each.result(60) for each in heard + sending] == [messages, messages, None, None]


def test_messages_that_came_together_are_all_polled_and_then_the_last_words(ends):
    for text in "abc":
        ends[0].send(Admit(text))
    assert [ends[1].poll() for _ in range(4)] == [*map(Admit, "abc"), None]
    ends[0].close(MismatchError("the reason"))
    assert ends[1].hung_up()
    with pytest.raises(MismatchError, match="the reason"):
        ends[1].check_alive()


def test_a_send_that_was_cut_short_is_not_taken_for_tampering(ends):
    ends[0].waiter = Waiter(0.01)
    with pytest.raises(DeadlineError):
        ends[0].send(Admit("x" * (8 << 20)))
    assert ends[1].poll() is None
    ends[0].close()
    with pytest.raises(PeerLostError, match="died or was cut off"):
        ends[1].next("")


def test_a_message_slipped_in_before_tls_is_never_read(plain):
    plain[0].send(StartTls())
    plain[0].send(Admit("in clear"))
    plain[1].expect(StartTls, "")
    with pytest.raises(ProtocolError, match="changed, lost or repeated"):
        plain[1].start_tls(context_of("secret", True))
    assert plain[1].poll() is None
