"""Peers that speak the protocol by hand, so that a test can make them say anything."""

import contextlib
import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import msgspec

from crosscard import Receiver
from crosscard.link.channel import Channel
from crosscard.link.messages import PROTOCOL
from crosscard.link.waiting import Waiter
from crosscard.sync.device import Device
from crosscard.sync.messages import Accept, Entries, Hello, Linked, Offer, Prepared, Welcome, rows_of
from crosscard.sync.transport.bridge import PATTERN_BYTES, pattern
from crosscard.sync.transport.ring import create_ring, map_ring
from crosscard.sync.weights import manifest_of


def header(size, protocol=PROTOCOL):
    return struct.pack("<2sHI", b"XC", protocol, size)


def connect(address):
    """A channel to a sender of the test's own."""
    if address.startswith("tcp://"):
        sock = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))
    else:
        sock = socket.socket(socket.AF_UNIX)
        sock.connect(address)
    return Channel(sock, "the sender", Waiter(30))


def hello(**location):
    return Hello(msgspec.structs.replace(Device("cpu").location(), **location), None, None)


class HandSender:
    """Plays the sender to a real receiver, whose `receive` is the future `outcome`."""

    def __init__(self, address, held):
        self.stack = contextlib.ExitStack()
        self.held = held
        self.listening = self.stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        self.listening.settimeout(30)
        self.threads = self.stack.enter_context(ThreadPoolExecutor(1))
        self.receiver = self.stack.enter_context(Receiver(address, held, timeout=30))
        self.descriptor = create_ring()
        self.stack.callback(os.close, self.descriptor)
        self.ring = map_ring(self.descriptor)

    def accept(self):
        self.outcome = self.threads.submit(self.receiver.receive)
        self.channel = Channel(self.listening.accept()[0], "the receiver", Waiter(30))
        self.stack.callback(self.channel.close)
        self.channel.expect(Hello, "")
        return self.channel

    def link(self):
        self.ring[:PATTERN_BYTES] = pattern()
        self.accept().send(Welcome("shm"), self.descriptor)
        self.channel.expect(Linked, "")
        return self.channel

    def agree(self):
        rows = rows_of(manifest_of(self.held))
        self.link().send(Offer(rows))
        self.channel.expect(Accept, "")
        self.channel.send(Entries(rows))
        self.channel.expect(Prepared, "")
        return self.channel

    def error(self):
        return self.outcome.exception(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stack.close()
