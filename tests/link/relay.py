"""A network between a test's own sender and receiver, which keeps what it carries and can spoil one place in it."""

import contextlib
import socket
import threading
from collections import defaultdict
from typing import NamedTuple

EDITS = {
    "flip": lambda past, rest: bytes([rest[0] ^ 1]) + rest[1:],
    "drop": lambda past, rest: rest[1:],
    "repeat": lambda past, rest: past[-1:] + rest,
    "replay": lambda past, rest: past[-200:] + rest,
}


class Fault(NamedTuple):
    stream: tuple[int, str]
    """The connection's number, of which 0 is the channel, and the side that writes."""
    offset: int
    edit: str


class Relay:
    def __init__(self, target, fault=None):
        self.target, self.fault, self.struck = target, fault, False
        self.carried = defaultdict(bytearray)
        self.sockets = [socket.create_server((target[0], 0))]
        self.address = f"tcp://{target[0]}:{self.sockets[0].getsockname()[1]}"
        self.threads = []
        self.start(self.accept)

    def start(self, call, *arguments):
        self.threads.append(threading.Thread(target=call, args=arguments, daemon=True))
        self.threads[-1].start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                number = len(self.sockets) // 2
                receiver, sender = self.sockets[0].accept()[0], socket.create_connection(self.target)
                self.sockets += [receiver, sender]
                self.start(self.carry, (number, "sender"), sender, receiver)
                self.start(self.carry, (number, "receiver"), receiver, sender)

    def carry(self, stream, source, sink):
        past, fault = self.carried[stream], self.fault
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if fault and fault.stream == stream and 0 <= (at := fault.offset - len(past)) < len(data):
                    self.struck, edited = True, data[:at] + EDITS[fault.edit](past + data[:at], data[at:])
                else:
                    edited = data
                past += data
                sink.sendall(edited)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def close(self):
        for sock in self.sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        for thread in self.threads:
            thread.join(30)
        for sock in self.sockets:
            sock.close()
