"""`send_async` and numbered versions, between a plain sender and receiver."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from crosscard import DeadlineError, PeerLostError, Receiver, Sender, UsageError


@pytest.fixture
def linked(address, device):
    """A sender and a receiver that have had one sync, with the weights of each."""
    sent, held = ({"w": torch.full((50_000,), value, device=device)} for value in (1.0, 0.0))
    with Sender(address, delta=True) as sender, Receiver(address, held) as receiver, ThreadPoolExecutor(1) as pool:
        first = pool.submit(receiver.receive)
        sender.send(sent, version=0)
        assert first.result().version == 0
        yield sender, receiver, sent, held


def test_the_weights_may_change_as_soon_as_it_returns(linked):
    sender, receiver, sent, held = linked
    sent["w"][::100] = 2
    expected = sent["w"].clone()
    handle = sender.send_async(sent, version=120)
    sent["w"].fill_(9)
    with pytest.raises(DeadlineError, match="goes on"):
        handle.result(0.01)
    assert not handle.done()
    assert receiver.receive().version == handle.result(20).version == 120
    assert torch.equal(held["w"], expected)


def test_a_repair_reads_the_snapshot_and_not_the_weights_that_have_moved_on(linked):
    sender, receiver, sent, held = linked
    held["w"][7] = -1
    handle = sender.send_async(sent)
    sent["w"].fill_(9)
    receiver.receive()
    assert handle.result(20).repaired == ("w",)
    assert held["w"].eq(1).all()


def test_a_version_that_does_not_grow_is_refused_and_costs_no_delta(linked):
    sender, receiver, sent, _ = linked
    with pytest.raises(UsageError, match="from 1 up"):
        sender.send_async(sent, version=0)
    handle = sender.send_async(sent)
    receiver.receive()
    assert (handle.result(20).version, handle.result().mode) == (1, "delta")


def test_an_error_that_nobody_asked_for_comes_from_close(linked):
    sender, receiver, sent, _ = linked
    sender.send_async(sent)
    receiver.close()
    with pytest.raises(PeerLostError):
        sender.close()
