"""The contract of `Transport`, for each implementation, with no sender or receiver around it."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from crosscard.link.address import Address
from crosscard.link.channel import Channel
from crosscard.link.listener import Listener
from crosscard.link.waiting import Waiter
from crosscard.sync.device import Device
from crosscard.sync.format.frames import SLOT_BYTES, SLOTS
from crosscard.sync.messages import Welcome
from crosscard.sync.transport import group, tls
from crosscard.sync.transport.bridge import Bridge
from crosscard.sync.transport.choice import make_transport
from crosscard.sync.transport.ring import create_ring, map_ring
from tests.ports import free_port
from tests.sync.pairs import noise

CPU = Device("cpu")
NAMES = ["shm", "tls", "gloo", "nccl", "xccl"]


class End:
    def __init__(self, name, sock, listener, stack):
        self.channel = Channel(sock, "the peer", Waiter(30), listener.address)
        self.transport = make_transport(name, self.channel, CPU)
        self.stack = stack
        stack.callback(self.close)

    def map(self, ring):
        self.stack.callback(os.close, ring)
        self.bridge = Bridge(map_ring(ring), CPU, self.channel.waiter)
        self.slots = self.bridge.buffers if self.transport.on_card else self.bridge.host
        return ring

    def take(self, slot):
        self.channel.waiter.until(lambda: self.channel.check_alive() or self.transport.arrived(slot), "a slot")
        return self.slots[slot]

    def close(self):
        self.channel.close()
        self.transport.close()


@pytest.fixture(params=NAMES)
def ends(request, monkeypatch):
    """gloo stands in for the cards' libraries, beneath our own code for them."""
    make = group.make_backend
    monkeypatch.setattr(group, "make_backend", lambda _, *rest: make("gloo", *rest))
    monkeypatch.setattr(tls, "LANES", 3)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(
            contextlib.closing(Listener(Address.parse(f"tcp://127.0.0.1:{free_port()}", "")))
        )
        yield connect(listener, *(End(request.param, sock, listener, stack) for sock in socket.socketpair()))


def connect(listener, sender, receiver):
    ring = sender.map(create_ring())
    with ThreadPoolExecutor(1) as threads:
        invited = threads.submit(sender.transport.invite, sender.bridge, ring, listener)
        welcome = receiver.channel.expect(Welcome, "invite")
        receiver.map(receiver.transport.open_ring())
        receiver.transport.join(receiver.bridge, welcome)
        invited.result(60)
    return sender, receiver


def test_every_slot_can_be_in_flight_and_be_used_again(ends):
    sender, receiver = ends
    sizes = [1, 0, SLOT_BYTES, 4097, 8, 100_000]
    assert len(sizes) == SLOTS
    for turn, order in enumerate([range(SLOTS), range(SLOTS)[::-1]]):
        sent = {
            slot: noise((size,), torch.uint8, seed=10 * turn + slot) for slot, size in zip(order, sizes, strict=True)
        }
        for slot, data in sent.items():
            sender.slots[slot][: len(data)] = data
            sender.transport.send(slot, len(data), None)
        for slot, data in sent.items():
            receiver.transport.receive(slot, len(data), None)
        for slot, data in sent.items():
            assert torch.equal(receiver.take(slot)[: len(data)], data)


def test_either_the_ring_is_shared_or_packed_bytes_travel_alone(ends):
    sender, receiver = ends
    sender.slots[2][:8] = 7
    if sender.transport.shares_ring:
        assert receiver.slots[2][:8].tolist() == [7] * 8
        return
    receiver.transport.receive(2, 3, None)
    assert not receiver.transport.arrived(2)
    sender.transport.send(2, 8, None, packed=bytes([1, 2, 3]))
    assert receiver.take(2)[:8].tolist() == [1, 2, 3, 0, 0, 0, 0, 0]
    assert sender.slots[2][:8].tolist() == [7] * 8  # another receiver may want them unpacked


def test_it_closes_at_once_with_a_slot_still_due_and_closes_again(ends):
    sender, receiver = ends
    receiver.transport.receive(0, 100, None)
    for end in receiver, receiver, sender:
        Waiter(10).in_thread(end.transport.close, "the transport to close", lambda: None)
