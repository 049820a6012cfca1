"""The sender's sockets: binds the address, and admits only peers that may attach."""

import contextlib
import errno
import os
import secrets
import socket
import ssl
import stat
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from functools import partial

from crosscard.errors import PeerLostError, ProtocolError, ResourceError, UsageError
from crosscard.link.address import HANDSHAKE_MESSAGE, Address, check_same_user
from crosscard.link.channel import MAX_MESSAGE, Channel, M, own
from crosscard.link.descriptors import need_descriptors
from crosscard.link.identity import context_of
from crosscard.link.lobby import Greeting, Lobby
from crosscard.link.messages import Admit, Lane, Message, StartTls


class Listener:
    """The sockets that peers connect to. It admits them in the background, and several owners may take from it.

    It hangs up on a peer whose first message is not one of `kinds`.
    """

    def __init__(self, address: Address, kinds: tuple[type[Message], ...] = (Message,)) -> None:
        need_descriptors(2)
        self.address = address
        local_socket = f"crosscard-{secrets.token_hex(16)}"
        self._tickets: set[bytes] = set()
        # As TLS's client, it shows nothing that comes of the token until the peer has proved it.
        context = None if address.host is None else context_of(address.token, server_side=False)
        sockets = [_bind(address)]
        self._unlink: weakref.finalize[..., Listener] | None = None
        if address.host is None:
            self._own_file()
        else:
            # Only a Unix socket can pass the ring. An abstract one leaves no file, and stops at the host's edge.
            sockets.append(own(socket.socket(socket.AF_UNIX)))
            sockets[1].bind("\0" + local_socket)
            sockets[1].listen(socket.SOMAXCONN)
        # The thread must not refer to the listener, which would then never be collected.
        greet = partial(_greet, address, context, local_socket, self._tickets)
        self._lobby = Lobby(address.text, sockets, partial(_only, (*kinds, Lane), greet))
        self._close_lobby = weakref.finalize(self, self._lobby.close)

    def take(self, kind: type[M], wanted: Callable[[M], bool] = lambda message: True) -> tuple[Channel, M] | None:
        """The peer that has waited longest, of those whose first message is a `kind` that is `wanted`.

        It never blocks, and any thread may call it. Give the channel your own `peer` and `waiter`.
        """
        return self._lobby.take(kind, wanted)

    def take_departed(self, kind: type[M], wanted: Callable[[M], bool]) -> tuple[Channel, M] | None:
        """`take`, among the last few that died or failed while they waited. The channel is closed, and has a `loss`."""
        return self._lobby.take_departed(kind, wanted)

    @contextlib.contextmanager
    def tickets(self, count: int) -> Iterator[list[bytes]]:
        """Within the block, each admits one `Lane`."""
        tickets = [secrets.token_bytes(16) for _ in range(count)]
        self._tickets.update(tickets)
        try:
            yield tickets
        finally:
            self._tickets.difference_update(tickets)

    def check(self, needed: bool) -> None:
        """Bind the socket's file again if it was deleted. If a peer is `needed`, raise what keeps one from coming."""
        obstacle, self._lobby.obstacle = self._lobby.obstacle, None
        if obstacle and needed:
            raise obstacle
        if self._unlink is None or not self._close_lobby.alive or _inode(self.address.text) == self._inode:
            return
        try:
            need_descriptors(2)
            sock = _bind(self.address)
        except (UsageError, ResourceError) as error:
            if needed:
                raise type(error)(f"The sender's socket file was deleted or replaced. {error}") from None
            return
        self._own_file()
        self._lobby.replace(sock)

    @property
    def refusal(self) -> str:
        """A clause about the last connection that was refused, for the error of a wait in vain. It may be empty."""
        if self._lobby.refusal is None:
            return ""
        why, when = self._lobby.refusal
        return f", and one was refused {time.monotonic() - when:.0f} s ago ({why})"

    def close(self) -> None:
        if self._unlink:
            self._unlink()
        self._close_lobby()

    def _own_file(self) -> None:
        if self._unlink:
            self._unlink.detach()
        self._inode = _inode(self.address.text)
        self._unlink = weakref.finalize(self, _unlink, self.address.text, self._inode, os.getpid())


def _only(kinds: tuple[type[Message], ...], greet: Callable[[Channel], Greeting], channel: Channel) -> Greeting:
    if not isinstance(first := (yield from greet(channel)), kinds):
        raise PeerLostError(f"The program at this address takes no {type(first).__name__}.")
    return first


def _greet(
    address: Address, context: ssl.SSLContext | None, local_socket: str, tickets: set[bytes], channel: Channel
) -> Greeting:
    if context is None or channel.local:
        check_same_user(channel.socket)
        return (yield from _hear(channel))
    channel.limit = HANDSHAKE_MESSAGE
    channel.send(StartTls())
    answer = yield from _hear(channel)
    if isinstance(answer, Lane):
        try:
            tickets.remove(answer.ticket)
        except KeyError:
            raise ProtocolError("A tls connection came with a ticket that is unknown or used. Sync again.") from None
        return answer
    channel.narrow(answer, StartTls)
    channel.start_tls(context)
    while not channel.secure():
        yield
    channel.send(Admit(local_socket))
    channel.limit = MAX_MESSAGE if address.token else HANDSHAKE_MESSAGE
    first = yield from _hear(channel)
    if not address.token:
        raise ProtocolError(
            f"With no token, {address.text} admits only the sender's own user on its own host. "
            "Set CROSSCARD_TOKEN on both sides."
        )
    return first


def _hear(channel: Channel) -> Generator[None, None, Message]:
    while (message := channel.poll()) is None:
        yield
    return message


def _bind(address: Address) -> socket.socket:
    sock = own(socket.socket(address.family))
    try:
        if address.host is None:
            _clear_stale(address.text)
            os.fchmod(sock.fileno(), 0o600)  # bind gives the file this mode
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(address.target)
        sock.listen(socket.SOMAXCONN)
    except OSError as error:
        sock.close()
        step = {
            errno.EADDRINUSE: "Another sender, program or file is using it: stop that, or choose another address.",
            errno.ENOENT: "Create its folder first.",
            errno.EADDRNOTAVAIL: "Name an address of this host.",
        }.get(error.errno or 0, "Choose another address.")
        raise UsageError(f"Cannot listen on {address.text}: {error.strerror}. {step}") from None
    return sock


def _clear_stale(path: str) -> None:
    """Remove a socket that a killed sender left. Anything else at `path` stays, and fails the bind."""
    with contextlib.suppress(FileNotFoundError), own(socket.socket(socket.AF_UNIX)) as probe:
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)


def _inode(path: str) -> int:
    """That of the file at `path`, or 0 if there is none."""
    try:
        return os.stat(path).st_ino
    except OSError:
        return 0


def _unlink(path: str, inode: int, pid: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        if os.getpid() == pid and _inode(path) == inode:
            os.unlink(path)
