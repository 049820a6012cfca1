"""The sender's sockets: binds the address, and admits only peers that may attach."""

import contextlib
import errno
import os
import secrets
import select
import socket
import stat
import weakref

from crosscard.errors import ProtocolError, ResourceError, UsageError
from crosscard.link.address import HANDSHAKE_MESSAGE, Address, check_same_user
from crosscard.link.channel import MAX_MESSAGE, Channel, M, own
from crosscard.link.descriptors import need_descriptors
from crosscard.link.messages import Admit, Challenge, Proof
from crosscard.link.waiting import Waiter

_HANDSHAKE_SECONDS = 5.0


class Listener:
    """The sockets that receivers connect to, and the sender's half of the handshake."""

    def __init__(self, address: Address) -> None:
        need_descriptors(2)
        self._address = address
        self._local_socket = f"crosscard-{secrets.token_hex(16)}"
        self.sockets = [_bind(address)]
        self._unlink: weakref.finalize[..., Listener] | None = None
        if address.host is None:
            self._own_file()
        else:
            # Only a Unix socket can pass the ring. An abstract one leaves no file, and stops at the host's edge.
            self.sockets.append(own(socket.socket(socket.AF_UNIX)))
            self.sockets[1].bind("\0" + self._local_socket)
            self.sockets[1].listen(socket.SOMAXCONN)

    def accept(self, timeout: float) -> Channel | None:
        """A waiting connection, not yet trusted."""
        for listening in self.sockets:
            try:
                sock, _ = listening.accept()
            except (BlockingIOError, ConnectionAbortedError):
                continue
            except OSError:
                # Without a descriptor to spare, accept fails even when nobody is waiting.
                poller = select.poll()
                poller.register(listening, select.POLLIN)
                if poller.poll(0):
                    raise
                continue
            return Channel(sock, "a new receiver", Waiter(min(timeout, _HANDSHAKE_SECONDS)))
        return None

    def keep_bound(self, needed: bool) -> None:
        """Bind the socket's file again if it was deleted. A failure raises only if a receiver is `needed`."""
        if self._unlink is None or _inode(self._address.text) == self._inode:
            return
        try:
            need_descriptors(2)
            sock = _bind(self._address)
        except (UsageError, ResourceError) as error:
            if needed:
                raise type(error)(f"The sender's socket file was deleted or replaced. {error}") from None
            return
        old, self.sockets[0] = self.sockets[0], sock
        self._own_file()
        old.close()

    def greet(self, channel: Channel, kind: type[M]) -> M:
        if channel.local:
            check_same_user(channel.socket)
            return channel.expect(kind, "introduce itself")
        channel.limit = HANDSHAKE_MESSAGE
        nonce = secrets.token_bytes(32)
        channel.send(Challenge(nonce))
        proof = channel.expect(Proof, "prove the token")
        self._address.check_signature(b"receiver", nonce, proof.mac)
        channel.send(Admit(self._address.sign(b"sender", proof.nonce), self._local_socket))
        channel.limit = MAX_MESSAGE if self._address.token else HANDSHAKE_MESSAGE
        hello = channel.expect(kind, "introduce itself")
        if not self._address.token:
            raise ProtocolError(
                f"With no token, {self._address.text} admits only the sender's own user on its own host. "
                "Set CROSSCARD_TOKEN on both sides."
            )
        return hello

    def close(self) -> None:
        if self._unlink:
            self._unlink()
        for sock in self.sockets:
            sock.close()

    def _own_file(self) -> None:
        if self._unlink:
            self._unlink.detach()
        self._inode = _inode(self._address.text)
        self._unlink = weakref.finalize(self, _unlink, self._address.text, self._inode, os.getpid())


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
