"""The two ends of a lane: a TLS connection that carries parts of frames one way, in order."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from pathlib import Path

from crosscard.errors import CrosscardError, DeadlineError, PeerLostError, ResourceError
from crosscard.link.channel import Channel, own
from crosscard.link.descriptors import blame_descriptors
from crosscard.link.tls import make_context, tampered
from crosscard.link.waiting import GRACE, Waiter, start_daemon
from crosscard.sync.transport import lane_reader

_LAST_WORDS_SECONDS = 1.0


class LaneWriter:
    """The sender's end. A thread is enough, as `ssl` writes a whole part without the GIL.

    It reports no failure: it hangs up, and the receiver, which is waiting for the bytes, says so on the channel.
    """

    def __init__(self, sock: socket.socket, identity: str) -> None:
        self._tls = make_context(identity, server_side=False).wrap_socket(sock, do_handshake_on_connect=False)
        own(self._tls).setblocking(True)  # the sender's waits have the deadlines, and `close` ends a write
        self._parts: queue.SimpleQueue[memoryview | None] = queue.SimpleQueue()
        self._ended, self._pid = threading.Event(), os.getpid()
        start_daemon(self._run, "crosscard-lane", self.close)

    def write(self, part: memoryview) -> None:
        self._parts.put(part)

    def close(self) -> None:
        if self._pid == os.getpid():
            self._hang_up()
            self._parts.put(None)
            self._ended.wait(GRACE)

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])  # OpenSSL's writes can raise it
        try:
            self._tls.do_handshake()
            while self._write_next():
                pass
        except OSError:
            self._hang_up()
            while self._parts.get() is not None:  # the descriptor stays ours for as long as `close` may use it
                pass
        self._tls.close()
        self._ended.set()

    def _write_next(self) -> bool:
        if (part := self._parts.get()) is None:
            return False
        self._cork(True)  # or each record would be a packet of its own
        while part:
            part = part[self._tls.write(part) :]
        self._cork(False)
        return True

    def _cork(self, corked: bool) -> None:
        if self._tls.family != socket.AF_UNIX:
            self._tls.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, corked)

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._tls, socket.SHUT_RDWR)  # SSLSocket's own would first turn TLS off


class LaneReader:
    """The receiver's end: a process that runs `lane_reader`."""

    def __init__(self, sock: socket.socket, identity: str, ring: int, channel: Channel) -> None:
        self._channel, self._pid = channel, os.getpid()
        self.due: deque[int | None] = deque([None])
        """The slot of each part that has yet to arrive. None stands for the handshake."""
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        own(self._control).send(identity.encode())
        descriptors = [theirs.fileno(), sock.fileno(), ring]
        paths = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[3])]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-m", lane_reader.__name__, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                cwd="/",
                env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
                pass_fds=descriptors,
                start_new_session=True,  # a Ctrl-C is the receiver's to handle
            )
        except OSError as error:
            self._control.close()
            blame_descriptors(error)
            raise ResourceError(
                f"The tls transport cannot start {sys.executable!r} to decrypt frames: {error}. "
                "Check `ulimit -u` and the container's limit on processes."
            ) from None
        finally:
            theirs.close()

    def read(self, slot: int, start: int, end: int) -> None:
        """Have the lane's next bytes fill that part of the ring."""
        self.due.append(slot)
        with contextlib.suppress(ConnectionError):  # `poll` says why
            self._control.send(lane_reader.ORDER.pack(start, end), socket.MSG_NOSIGNAL)

    def poll(self) -> None:
        """Strike off the parts that have arrived."""
        while self.due:
            try:
                answer = self._control.recv(lane_reader.LONGEST)
            except BlockingIOError:
                return
            except ConnectionError:
                answer = b""
            if answer != lane_reader.DONE:
                raise self._failure(answer)
            self.due.popleft()

    def close(self) -> None:
        self._control.close()
        if self._pid == os.getpid():
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(GRACE)

    def _failure(self, answer: bytes) -> CrosscardError:
        peer = self._channel.peer
        if not answer:
            return PeerLostError(
                f"Process {self._process.pid}, which decrypts the frames from {peer}, has died. "
                "The next sync starts another."
            )
        if answer != lane_reader.CUT:
            return tampered(peer, answer.decode())
        with contextlib.suppress(DeadlineError):  # a sender that has left says why on the channel, which may be slower
            Waiter(_LAST_WORDS_SECONDS).until(self._channel.check_alive, "")
        return PeerLostError(f"A tls connection from {peer} was cut off. The next sync reconnects.")
