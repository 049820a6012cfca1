"""The receiver's side of connecting: reaches the sender, and checks that it may be trusted."""

import contextlib
import socket
from collections.abc import Callable

from crosscard.errors import ProtocolError, UsageError
from crosscard.link.address import HANDSHAKE_MESSAGE, Address, check_same_user
from crosscard.link.channel import MAX_MESSAGE, Channel
from crosscard.link.descriptors import blame_descriptors
from crosscard.link.identity import context_of
from crosscard.link.messages import Admit, Lane, Message, StartTls
from crosscard.link.waiting import Waiter


def reach(address: Address, patience: Waiter, check: Callable[[], None] = lambda: None) -> socket.socket:
    """A connection to `address`, as soon as something listens there. `check` may raise to end the wait."""
    address = address.refreshed()

    def attempt() -> socket.socket | None:
        check()
        try:
            return _connect(address.family, address.target, min(patience.timeout, 1.0))
        except PermissionError:
            raise UsageError(f"No permission to connect to {address.text}. Run as the sender's user.") from None
        except OSError:
            return None

    return patience.until(attempt, f"a sender at {address.text}")


def authenticate(address: Address, sock: socket.socket, waiter: Waiter) -> Channel:
    channel = Channel(sock, f"the sender at {address.text}", waiter, address)
    try:
        if channel.local:
            check_same_user(sock)
            return channel
        channel.limit = HANDSHAKE_MESSAGE
        context = context_of(address.token, server_side=True)
        channel.expect(StartTls, "start a sync")
        channel.send(StartTls())
        channel.start_tls(context)
        admit = channel.expect(Admit, "prove the token")
        channel.limit = MAX_MESSAGE
        local = _connect_locally(admit.local_socket)
        if local is None and not address.token:
            raise ProtocolError(
                f"The sender at {address.text} is another user's or host's. Set CROSSCARD_TOKEN on both sides."
            )
    except BaseException as error:
        channel.close(error)
        raise
    if local is None:
        return channel
    channel.close()
    return Channel(local, channel.peer, waiter, address)


def open_lane(channel: Channel, ticket: bytes) -> socket.socket:
    """One more connection to the listener that `channel` came from, which gave `ticket`. It is not yet secured."""
    if channel.dialled is None:
        raise UsageError(f"{channel.peer} was not dialled from here, so no lane can be. Use `authenticate`.")
    lane = Channel(reach(channel.dialled, channel.waiter, channel.check_alive), channel.peer, channel.waiter)
    lane.limit = HANDSHAKE_MESSAGE

    def greeting() -> Message | None:
        channel.check_alive()
        return lane.poll()

    try:
        if not lane.local:
            lane.narrow(lane.waiter.until(greeting, f"{lane.peer} to take a connection", [lane.socket]), StartTls)
        lane.send(Lane(ticket))
    except BaseException:
        lane.socket.close()
        channel.check_alive()
        raise
    return lane.socket


def _connect_locally(name: str) -> socket.socket | None:
    if name.startswith("crosscard-"):
        with contextlib.suppress(OSError, ProtocolError), contextlib.ExitStack() as unless_ours:
            local = unless_ours.enter_context(_connect(socket.AF_UNIX, "\0" + name, 1.0))
            check_same_user(local)
            unless_ours.pop_all()
            return local
    return None


def _connect(family: socket.AddressFamily, target: str | tuple[str, int], timeout: float) -> socket.socket:
    try:
        sock = socket.socket(family)
    except OSError as error:
        blame_descriptors(error)  # callers take any OSError to mean that no sender is there
        raise
    try:
        sock.settimeout(timeout)
        sock.connect(target)
    except OSError:
        sock.close()
        raise
    return sock


def knock(address: Address, timeout: float) -> socket.socket:
    """One try of `reach`. An `OSError` says why nothing answered."""
    address = address.refreshed()
    return _connect(address.family, address.target, timeout)
