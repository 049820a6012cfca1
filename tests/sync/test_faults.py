"""Peers that die, freeze or fail midway. benchmarks/faults holds the harness with real processes."""

import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from msgspec.structs import replace

from crosscard import CrosscardError, DeadlineError, PeerLostError, Receiver, ResourceError, Sender, UsageError
from crosscard.link.messages import Failure
from crosscard.sync.device import Device
from crosscard.sync.format.frames import SLOTS
from crosscard.sync.sender.outlet import Outlet
from crosscard.sync.weights import manifest_of
from tests.sync.pairs import Pair, assert_same, model, noise, nudge
from tests.sync.shards import Loader
from tests.sync.wire import connect, hello

ROOT = Path(__file__).parents[2]


def benchmark(name, *arguments, status=0):
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)


def many(device="cpu", seed=0):
    return {f"w{n}": noise((5000,), device=device, seed=seed + n) for n in range(2 * SLOTS)}


def backwards(weights):
    """Out of order, each tensor takes a frame, so the first are written before the last is asked for."""
    return iter(list(weights.items())[::-1])


@pytest.mark.slow
def test_a_sample_of_kills_and_freezes():
    summary = benchmark("faults", "--faults=8", "--jobs=2")
    assert (summary["faults"], summary["problems"]) == (8, [])
    assert set(summary["kind"]) == {"kill", "freeze"}


@pytest.mark.slow
@pytest.mark.wide
def test_more_kills_and_freezes():
    summary = benchmark("faults", "--faults=30", "--seed=8")
    assert (summary["faults"], summary["problems"]) == (30, [])


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make network namespaces")
def test_kills_and_freezes_between_two_hosts():
    summary = benchmark("faults", "--hosts", "--faults=12", "--jobs=2")
    assert (summary["transport"], summary["problems"]) == ({"tls": 12}, [])


@pytest.mark.slow
def test_a_sample_of_faults_among_servers_that_keep_generating():
    summary = benchmark("faults", "--servers", "--faults=16", "--timeout=4")
    assert (summary["faults"], summary["problems"], summary["responses"]["mixed"]) == (16, [], 0)
    assert summary["responses"]["whole"] > 0
    assert set(summary["kind"]) == {"kill", "freeze"}


@pytest.mark.slow
def test_without_the_pause_a_response_from_mixed_versions_is_seen():
    summary = benchmark("faults", "--servers", "--sabotage=pause", "--faults=1", "--seed=7", status=1)
    assert summary["responses"]["mixed"] > 0


@pytest.mark.slow
def test_a_short_soak(device):
    summary = benchmark("soak", "--syncs=600", f"--device={device}")
    assert summary["flat"] and summary["modes"]["delta"] > 550


@pytest.mark.parametrize("transport", ["shm", "tls", "gloo"])
def test_a_stream_that_raises_midway(address, transport):
    weights, held = many(), many(seed=50)

    def failing():
        yield from list(backwards(weights))[:-1]
        raise KeyError("the trainer's own fault")

    with Pair(address, held, transport=transport, delta=True) as pair:
        pair.sync(weights)
        nudge(weights, 0.01)
        with pytest.raises(KeyError) as caught:
            pair.sync(failing())
        assert caught.value.weights_touched and pair.outcomes[0].weights_touched
        assert isinstance(pair.outcomes[0], PeerLostError) and "the trainer's own fault" in str(pair.outcomes[0])
        assert pair.sync(weights).mode == "dense"
    assert_same(weights, held)


def test_a_stream_is_run_to_its_end_whatever_fails(address):
    class Failing(Loader):
        def load(self, tensors):
            next(tensors)
            raise OSError("the server's own fault")

    def send(sender, words, manifest=None):
        stream = backwards(many())
        with pytest.raises(CrosscardError, match=words):
            sender.send(stream, manifest)
        assert next(stream, None) is None

    with Sender(address, timeout=0.05) as sender:
        send(sender, "Waited 0.05 s for 1 receiver")
        send(sender, "manifest row", ["w0"])
    send(sender, "is closed")
    with Pair(address, Failing()) as pair:
        pair.threads.submit(pair.receivers[0].receive)
        send(pair.sender, "the server's own fault", manifest_of(many()))


def test_running_out_of_memory_while_encoding(address, device, monkeypatch):
    weights, held, ship = many(device), many(device, seed=50), Outlet.ship

    def ship_then_allocate(outlet, *frame):
        ship(outlet, *frame)
        if outlet.touched:
            torch.empty(1 << 50, dtype=torch.uint8, device=device)

    with Pair(address, held, delta=True) as pair:
        pair.sync(weights)
        nudge(weights, 0.01)
        with monkeypatch.context() as patch, pytest.raises(ResourceError, match="sender ran out of memory") as caught:
            patch.setattr(Outlet, "ship", ship_then_allocate)
            pair.sync(backwards(weights))
        assert caught.value.weights_touched and "out of memory" in str(pair.outcomes[0])
        assert pair.sync(weights).mode == "dense"
        nudge(weights, 0.01, seed=1)
        assert pair.sync(weights).mode == "delta"
    assert_same(weights, held)


def test_the_receiver_that_held_up_the_sync_is_named(address, monkeypatch):
    location = Device.location  # both are in this process, so each gives its thread's number as its own
    monkeypatch.setattr(Device, "location", lambda device: replace(location(device), pid=threading.get_native_id()))
    with Pair(address, model(), model()) as pair:
        prompt = pair.threads.submit(pair.receivers[0].receive)
        late = pair.threads.submit(lambda: pair.receivers[1].receive() and threading.get_native_id())
        pair.sender.send(model())
        prompt.result(60)
        pair.receivers[0]._waiter.timeout = 1
        waiting = pair.threads.submit(pair.receivers[0].receive)  # the other never calls
        with pytest.raises(DeadlineError, match=rf"while the receiver \(process {late.result(60)}\) held up the sync"):
            pair.sender.send(model())
        assert isinstance(waiting.exception(60), DeadlineError)


def test_a_late_sender_keeps_its_receiver_and_its_deltas(address):
    with Pair(address, model(), delta=True) as pair:
        pair.sync(model())
        pair.receivers[0]._waiter.timeout = 0.05
        with pytest.raises(DeadlineError, match=r"Waited 0\.05 s for the sender"):
            pair.receivers[0].receive()
        pair.receivers[0]._waiter.timeout = 30
        assert pair.sync(model()).mode == "delta"


def test_a_receiver_that_failed_in_the_queue_does_not_fail_its_replacement(address):
    with Pair(address, model()) as pair:
        earlier = connect(address)
        earlier.send(hello())
        earlier.send(Failure("KeyboardInterrupt", ""))
        earlier.socket.close()
        assert pair.sync(model()).version == 1


@pytest.mark.parametrize("by", ["another thread", "a signal handler"])
def test_closing_ends_a_sync_and_frees_the_address(address, by):
    sender = Sender(address, timeout=3600)
    before = signal.signal(signal.SIGUSR1, lambda *_: sender.close())
    close = sender.close if by == "another thread" else lambda: os.kill(os.getpid(), signal.SIGUSR1)
    (timer := threading.Timer(0.2, close)).start()
    try:
        with pytest.raises(UsageError, match="closed"):
            sender.send(model())
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, before)
    assert not os.path.exists(address)


@pytest.mark.parametrize("closed", ["sender", "receiver"])
def test_a_side_that_is_closed_during_a_sync_is_a_lost_peer_to_the_other(address, closed):
    """Each is closed from the other's thread, so it is sure to be waiting."""

    class Closing(Loader):
        def load(self, tensors):
            if closed == "sender":
                pair.sender.close()
            super().load(tensors)

    def stream():
        *first, last = backwards(many())
        yield from first
        if closed == "receiver":
            pair.receivers[0].close()
        yield last

    with Pair(address, Closing()) as pair, pytest.raises(CrosscardError) as failure:
        pair.sync(stream(), manifest_of(many()))
    errors = {"sender": failure.value, "receiver": pair.outcomes[0]}
    assert isinstance(errors.pop(closed), UsageError)
    (other,) = errors.values()
    assert isinstance(other, PeerLostError)
    assert str(other).endswith("was closed during a sync. (finding: sync-failed)")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_neither_use_nor_close_its_parents_sender(address):
    def child():
        with pytest.raises(UsageError, match="after a fork"):
            pair.sender.send([])
        pair.sender.close()

    with Pair(address, model(), transport="gloo", delta=True) as pair:
        pair.sync(model())
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(60)
        assert process.exitcode == 0 and os.path.exists(address)
        assert pair.sync(model()).mode == "delta"


def rings():
    return Path("/proc/self/maps").read_text().count("crosscard-ring")


def test_no_failure_leaves_a_ring_to_the_garbage_collector(address):
    """vLLM turns the collector down, and trainers keep errors."""

    def failing():
        yield from list(backwards(many()))[:-1]
        raise MemoryError

    with Pair(address, many()) as pair:
        pair.sync(many())
        gc.collect()
        gc.disable()
        try:
            before, errors = rings(), []
            for _ in range(2):
                receiving = pair.threads.submit(pair.receivers[0].receive)
                with pytest.raises(ResourceError) as caught:
                    pair.sender.send(failing())
                assert isinstance(receiving.exception(60), PeerLostError)
                del receiving
                errors.append(caught.value)
                pair.sync(many())
                pair.sender.disconnect()  # the receiver finds out at its next call
                pair.sync(many())
            assert rings() == before
        finally:
            gc.enable()


@pytest.mark.parametrize("transport", ["shm", "tls", "gloo"])
def test_closing_leaves_no_descriptor_ring_or_file(address, transport):
    def holdings():
        gc.collect()
        return psutil.Process().num_fds(), rings()

    def use():
        with Sender(address, transport=transport) as sender, Receiver(address, model()) as receiver:
            threads.submit(receiver.receive)
            sender.send(model())
        return sender, receiver  # still referred to

    with ThreadPoolExecutor(1) as threads:
        use()  # torch opens some descriptors once
        before = holdings()
        closed = use()
        assert all(now <= then for now, then in zip(holdings(), before, strict=True)), closed
    assert os.listdir(os.path.dirname(address)) == []
