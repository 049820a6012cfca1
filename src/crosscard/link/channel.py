"""Typed messages over a socket, with a deadline on every wait."""

import array
import contextlib
import functools
import operator
import os
import select
import socket
import ssl
import struct
import threading
import weakref
from typing import TypeVar

import msgspec

from crosscard.errors import CrosscardError, PeerLostError, ProtocolError
from crosscard.link.address import Address
from crosscard.link.descriptors import blame_descriptors, need_descriptors
from crosscard.link.messages import PROTOCOL, Failure, Goodbye, Message
from crosscard.link.tls import Session
from crosscard.link.waiting import Waiter
from crosscard.text import printable

MAX_MESSAGE = 64 << 20

M = TypeVar("M", bound=Message)

# Every version of the protocol keeps this header, so that peers of different versions can say so.
_HEADER = struct.Struct("<2sHI")
_MAGIC = b"XC"
_ENCODER = msgspec.msgpack.Encoder()
_LAST_TURN_SECONDS = 0.1
_TRUNCATED = int(socket.MSG_CTRUNC)
_FD_SPACE = socket.CMSG_LEN(array.array("i").itemsize)
# An idle receiver sends nothing, so only keepalives can tell it that the sender's host has gone or restarted.
_TCP_OPTIONS = {socket.TCP_NODELAY: 1, socket.TCP_KEEPIDLE: 2, socket.TCP_KEEPINTVL: 2, socket.TCP_KEEPCNT: 30}

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_accepting = threading.Lock()


def _close_sockets() -> None:
    for sock in list(_sockets):
        sock.close()


# A forked data loader that kept our sockets open would hide the trainer's death from its peers.
os.register_at_fork(after_in_child=_close_sockets)
os.register_at_fork(before=_accepting.acquire, after_in_parent=_accepting.release, after_in_child=_accepting.release)


def own(sock: socket.socket) -> socket.socket:
    """Make `sock` non-blocking, and keep it from forked children."""
    sock.setblocking(False)
    _sockets.add(sock)
    return sock


def accept(listening: socket.socket) -> socket.socket:
    """A new connection, which no fork by another thread can catch before it is owned."""
    with _accepting:
        return own(listening.accept()[0])


class VersionError(ProtocolError):
    """The peer is crosscard, at another version of the protocol."""


class Channel:
    """One connection, which carries messages; frames' bytes go by a transport.

    Any thread may send while another polls.
    """

    def __init__(self, sock: socket.socket, peer: str, waiter: Waiter, dialled: Address | None = None) -> None:
        self.socket = own(sock)
        self.dialled = dialled
        self.peer = peer
        self.waiter = waiter
        self.limit = MAX_MESSAGE
        self.traffic = 0
        self.close_reason: Failure | Goodbye | None = None
        """What the peer said as it left. One that died said nothing."""
        self.descriptor: int | None = None
        self._buffer = bytearray()
        self._tls: Session | None = None
        self._reading, self._writing = threading.RLock(), threading.Lock()
        self._torn = False
        """Part of a write has yet to leave, so that the peer could not read another."""
        self._poller = select.poll()
        self._poller.register(sock, select.POLLIN | select.POLLRDHUP)
        if not self.local:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _TCP_OPTIONS.items():
                sock.setsockopt(socket.IPPROTO_TCP, option, value)

    @property
    def local(self) -> bool:
        return self.socket.family == socket.AF_UNIX

    def start_tls(self, context: ssl.SSLContext) -> None:
        """Put all that follows under TLS. Reading moves the handshake along; send nothing until it is `secure`."""
        # Bytes that came in clear must never be taken for a message from the proved peer.
        early, self._buffer, self._tls = bytes(self._buffer), bytearray(), Session(context)
        self._take_in(early)

    def secure(self) -> bool:
        """Move the TLS handshake along, and say whether the peer has proved itself."""
        with self._reading:
            if self._poller.poll(0):
                self._fill()
        return self._tls is not None and self._tls.established

    def send(self, message: Message, descriptor: int | None = None) -> None:
        plain = _encode(message)
        self.traffic += len(plain)
        try:
            self._write(plain, descriptor)
        except OSError as error:
            if isinstance(error, CrosscardError):
                raise
            blame_descriptors(error)
            self.check_alive()
            raise self.loss() from None

    def poll(self) -> Message | None:
        """The next message, if it has arrived. Raises once the peer has failed or left."""
        with self._reading:
            while (message := self._parse()) is None:
                if not self._poller.poll(0):
                    return None
                self._fill()
        if isinstance(message, Failure | Goodbye):
            self.close_reason = message
            raise self.loss()
        return message

    def check_alive(self) -> None:
        """Raise if the peer has hung up, whatever it sent before."""
        with self._reading:
            if any(events & ~select.POLLIN for _, events in self._poller.poll(0)):
                while True:  # ends at its last words, or at the end of the stream
                    self.poll()

    def hung_up(self) -> bool:
        """Whether either end has hung up. Unlike the other methods, it reads nothing, and any thread may call it."""
        if (descriptor := self.socket.fileno()) < 0:
            return True
        poller = select.poll()
        poller.register(descriptor, select.POLLRDHUP)
        return bool(poller.poll(0)) or self.socket.fileno() < 0  # or that number is another socket's by now

    def next(self, what: str) -> Message:
        return self.waiter.until(self.poll, f"{self.peer} to {what}", [self.socket])

    def expect(self, kind: type[M], what: str) -> M:
        return self.narrow(self.next(what), kind)

    def narrow(self, message: Message, kind: type[M]) -> M:
        if not isinstance(message, kind):
            raise ProtocolError(
                f"{_capital(self.peer)} sent {type(message).__name__} where {kind.__name__} was due. "
                "Check that both sides run the same crosscard."
            )
        return message

    def close(self, error: BaseException | None = None) -> None:
        """Tell the peer why, if it is listening, and hang up."""
        with contextlib.suppress(OSError):
            self._say_last(_encode(Goodbye() if error is None else Failure.of(error)))
            self.socket.shutdown(socket.SHUT_WR)  # closing alone is put off while another thread polls the socket
            self.socket.recv(1 << 16)  # unread bytes would make TCP reset, and discard what we just said
        self.socket.close()
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None

    def loss(self) -> CrosscardError:
        """The error for a peer that has left, with its reason if it gave one."""
        if isinstance(self.close_reason, Failure):
            return self.close_reason.error(_capital(self.peer))
        how = "closed the connection" if self.close_reason else "died or was cut off"
        return PeerLostError(f"{_capital(self.peer)} {how}. The next sync reconnects, once it is running again.")

    def _say_last(self, plain: bytes) -> None:
        # In a forked child the socket is closed, and a lock may be held for ever.
        if self.socket.fileno() >= 0 and self._writing.acquire(timeout=_LAST_TURN_SECONDS):
            try:
                if not self._torn:
                    self.socket.send(self._tls.seal(plain) if self._tls else plain, socket.MSG_NOSIGNAL)
            finally:
                self._writing.release()

    def _write(self, plain: bytes, descriptor: int | None = None) -> None:
        rights = [] if descriptor is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))]

        rest = memoryview(plain)

        def sent() -> bool:
            nonlocal rest, rights
            with contextlib.suppress(BlockingIOError):
                rest, rights = rest[self.socket.sendmsg([rest], rights, socket.MSG_NOSIGNAL) :], []
            return not rest

        with self._writing:
            self._torn = True
            if self._tls:
                rest = memoryview(self._tls.seal(plain))
            self.waiter.until(lambda: not rest or sent(), f"{self.peer} to read a message")
            self._torn = False

    def _fill(self) -> None:
        try:
            data, rights, flags, _ = self.socket.recvmsg(1 << 16, _FD_SPACE, socket.MSG_CMSG_CLOEXEC)
        except OSError:
            raise self.loss() from None
        if flags & _TRUNCATED:  # the kernel drops a descriptor that there is no room for
            need_descriptors(1)
        for _, _, raw in rights:
            if self.descriptor is not None:
                os.close(self.descriptor)
            self.descriptor = array.array("i", raw)[0]
        if not data:
            raise self.loss()
        self._take_in(data)

    def _take_in(self, data: bytes) -> None:
        if self._tls is None:
            self._buffer += data
            return
        shaking = not self._tls.established
        self._buffer += self._tls.open(data, self.peer)
        if shaking:
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # the next read says why
                self._write(b"")

    def _parse(self) -> Message | None:
        if len(self._buffer) < _HEADER.size:
            return None
        magic, protocol, size = _HEADER.unpack_from(self._buffer)
        if magic != _MAGIC:
            raise ProtocolError(f"{_capital(self.peer)} is not crosscard: it sent {bytes(self._buffer[:16])!r}.")
        if protocol != PROTOCOL:
            raise VersionError(
                f"{_capital(self.peer)} speaks protocol version {protocol}, and this process version {PROTOCOL}. "
                "Install the same crosscard on both sides."
            )
        if size > self.limit:
            raise ProtocolError(
                f"{_capital(self.peer)} began a message of {size:,} bytes; the limit is {self.limit:,}."
            )
        end = _HEADER.size + size
        if len(self._buffer) < end:
            return None
        body = self._buffer[_HEADER.size : end]
        del self._buffer[:end]
        self.traffic += end
        try:
            message: Message = _decoder(*Message.__subclasses__()).decode(body)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ProtocolError(
                f"{_capital(self.peer)} sent a damaged message: {printable(str(error)[:200])}."
            ) from None
        return message


@functools.cache
def _decoder(*kinds: type[Message]) -> msgspec.msgpack.Decoder[Message]:
    return msgspec.msgpack.Decoder(functools.reduce(operator.or_, kinds))


def _encode(message: Message) -> bytes:
    body = _ENCODER.encode(message)
    if len(body) > MAX_MESSAGE:
        raise ProtocolError(f"A {type(message).__name__} takes {len(body):,} bytes; the limit is {MAX_MESSAGE:,}.")
    return _HEADER.pack(_MAGIC, PROTOCOL, len(body)) + body


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]
