"""Typed messages over a socket, with a deadline on every wait."""

import array
import contextlib
import functools
import operator
import os
import select
import socket
import struct
import threading
import weakref
from typing import TypeVar

import msgspec

from crosscard.errors import CrosscardError, PeerLostError, ProtocolError
from crosscard.link.descriptors import blame_descriptors, need_descriptors
from crosscard.link.messages import PROTOCOL, Failure, Goodbye, Message
from crosscard.link.waiting import Waiter
from crosscard.text import printable

MAX_MESSAGE = 64 << 20

M = TypeVar("M", bound=Message)

# Every version of the protocol keeps this header, so that peers of different versions can say so.
_HEADER = struct.Struct("<2sHI")
_MAGIC = b"XC"
_ENCODER = msgspec.msgpack.Encoder()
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
    """One connection between the sender and a receiver. It carries messages; frames' bytes go by a transport."""

    def __init__(self, sock: socket.socket, peer: str, waiter: Waiter) -> None:
        self.socket = own(sock)
        self.peer = peer
        self.waiter = waiter
        self.limit = MAX_MESSAGE
        self.traffic = 0
        self.close_reason: Failure | Goodbye | None = None
        """What the peer said as it left. One that died said nothing."""
        self.descriptor: int | None = None
        self._buffer = bytearray()
        self._poller = select.poll()
        self._poller.register(sock, select.POLLIN | select.POLLRDHUP)
        if not self.local:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _TCP_OPTIONS.items():
                sock.setsockopt(socket.IPPROTO_TCP, option, value)

    @property
    def local(self) -> bool:
        return self.socket.family == socket.AF_UNIX

    def send(self, message: Message, descriptor: int | None = None) -> None:
        rest = memoryview(_encode(message))
        self.traffic += len(rest)
        rights = [] if descriptor is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))]

        def sent() -> bool:
            nonlocal rest, rights
            with contextlib.suppress(BlockingIOError):
                rest, rights = rest[self.socket.sendmsg([rest], rights, socket.MSG_NOSIGNAL) :], []
            return not rest

        try:
            self.waiter.until(sent, f"{self.peer} to read a message")
        except OSError as error:
            if isinstance(error, CrosscardError):
                raise
            blame_descriptors(error)
            self.check_alive()
            raise self._lost() from None

    def poll(self) -> Message | None:
        """The next message, if it has arrived. Raises once the peer has failed or left."""
        while (message := self._parse()) is None:
            if not self._poller.poll(0):
                return None
            self._fill()
        if isinstance(message, Failure | Goodbye):
            self.close_reason = message
            raise message.error(_capital(self.peer)) if isinstance(message, Failure) else self._lost()
        return message

    def check_alive(self) -> None:
        """Raise if the peer has hung up, whatever it sent before."""
        if any(events & ~select.POLLIN for _, events in self._poller.poll(0)):
            while True:  # ends at its last words, or at the end of the stream
                self.poll()

    def hung_up(self) -> bool:
        """Whether either end has hung up. Unlike the other methods, it reads nothing, and any thread may call it."""
        if (descriptor := self.socket.fileno()) < 0:
            return True
        poller = select.poll()
        poller.register(descriptor, select.POLLRDHUP)
        return bool(poller.poll(0))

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
            self.socket.send(_encode(Goodbye() if error is None else Failure.of(error)), socket.MSG_NOSIGNAL)
            self.socket.shutdown(socket.SHUT_WR)  # closing alone is put off while another thread polls the socket
            self.socket.recv(1 << 16)  # unread bytes would make TCP reset, and discard what we just said
        self.socket.close()
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None

    def _fill(self) -> None:
        try:
            data, rights, flags, _ = self.socket.recvmsg(1 << 16, _FD_SPACE, socket.MSG_CMSG_CLOEXEC)
        except OSError:
            raise self._lost() from None
        if flags & _TRUNCATED:  # the kernel drops a descriptor that there is no room for
            need_descriptors(1)
        for _, _, raw in rights:
            if self.descriptor is not None:
                os.close(self.descriptor)
            self.descriptor = array.array("i", raw)[0]
        if not data:
            raise self._lost()
        self._buffer += data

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

    def _lost(self) -> PeerLostError:
        how = "closed the connection" if self.close_reason else "died or was cut off"
        return PeerLostError(f"{_capital(self.peer)} {how}. The next sync reconnects, once it is running again.")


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
