"""What other threads, and a Ctrl-C, may do to a sync."""

import contextlib
import itertools
import os
import sys
import threading

import pytest
import torch

from crosscard import DeadlineError, Receiver, Sender, UsageError
from crosscard.sync import side
from tests.sync.pairs import Pair, assert_same, model, nudge
from tests.waiting import wait_until


def test_connected_can_be_read_in_a_tight_loop(address):
    weights, held, seen, done = model(), model(seed=50), set(), threading.Event()

    def watch():
        while not done.is_set():
            seen.add(pair.sender.connected)

    with Pair(address, held, delta=True) as pair:
        pair.sync(weights)
        watching = pair.threads.submit(watch)
        try:
            for step in range(8):
                nudge(weights, 0.01, seed=step)
                assert pair.sync(weights).mode == "delta"
        finally:
            done.set()
            watching.result(60)
        assert seen == {1}
        pair.receivers[0].close()
        assert pair.sender.connected == 0
    assert_same(weights, held)


@pytest.mark.parametrize("call", ["send", "prepare", "disconnect"])
def test_a_second_thread_is_refused_and_harms_nothing(address, call):
    weights, held = model(), model(seed=50)
    arguments = {"send": [weights], "prepare": [[("q", torch.bfloat16, (1,))], "cpu"], "disconnect": []}[call]

    def stream():
        yield from weights.items()
        with pytest.raises(UsageError, match="already in a sync"):
            pair.threads.submit(getattr(pair.sender, call), *arguments).result(60)

    with Pair(address, held, delta=True) as pair:
        pair.sync(stream())
        assert pair.threads.submit(pair.sync, iter(weights.items())).result(60).mode == "delta"
    assert_same(weights, held)


def interrupted(call, step):
    """Run `call` with a Ctrl-C at that step of its entry or exit. Returns the error, or None past the last step."""
    steps = itertools.count()

    def profile(frame, event, _):
        # Python runs signal handlers on entering a function, and on coming back from C.
        ours = side.__file__ in (frame.f_code.co_filename, frame.f_back.f_code.co_filename)
        if ours and event in ("call", "c_return") and next(steps) == step:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        with contextlib.suppress(DeadlineError):
            call()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
    return None


@pytest.mark.parametrize("then", ["sync", "close"])
@pytest.mark.parametrize("kind", [Sender, Receiver])
def test_a_ctrl_c_at_any_step_leaves_the_side_usable(address, kind, then):
    weights = {"w": torch.ones(4)}
    for step in itertools.count():
        end = Sender(address, timeout=0.001) if kind is Sender else Receiver(address, weights, timeout=0.001)
        # The sender fails early, before it takes a ring.
        call = (lambda end=end: end.prepare(late(), "cpu")) if kind is Sender else end.receive
        error = interrupted(call, step)  # kept, with its frames, as a notebook keeps it
        if then == "sync":
            with pytest.raises(DeadlineError):
                call()
        end.close()
        assert not os.path.exists(address), step
        if error is None:
            break
    assert step > 10


def late():
    yield "w", torch.float32, (4,)
    raise DeadlineError("late")


def test_a_clean_up_that_was_cut_short_is_finished_by_the_next_call(address, monkeypatch):
    weights, held = model(), model(seed=50)

    def ctrl_c(*_):
        raise KeyboardInterrupt

    def stream():
        yield "q", weights["q"]
        (peer,) = pair.sender._peers.linked
        wait_until(lambda: peer.poll(print) or peer.ready)  # a receiver that came later would only connect again
        ctrl_c()

    with Pair(address, held, delta=True) as pair:
        pair.sync(weights)
        receiving = pair.threads.submit(pair.receivers[0].receive)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Sender, "_abandon", ctrl_c)
            pair.sender.send(stream(), [(name, tensor.dtype, tensor.shape) for name, tensor in weights.items()])
        sending = pair.threads.submit(pair.sender.send, weights)
        assert "KeyboardInterrupt" in str(receiving.exception(60))
        assert pair.receivers[0].receive().mode == sending.result(60).mode == "dense"
    assert_same(weights, held)
