"""A thread that comes back from torch while the interpreter shuts down aborts the process, so none may linger."""

import threading

import pytest
import torch

from crosscard import CrosscardError
from crosscard.sync.transport import group
from tests.sync.pairs import Pair
from tests.waiting import wait_until


@pytest.mark.parametrize("failing", [0, 1], ids=["sender", "receiver"])
def test_a_group_that_one_side_fails_to_form_leaves_no_thread_waiting(failing, address, monkeypatch):
    make, before, waiting = group.make_backend, set(threading.enumerate()), threading.Event()

    def make_backend(transport, store, rank, *rest):
        if rank == failing:
            assert waiting.wait(30)
            raise RuntimeError("no interface")
        waiting.set()
        return make(transport, store, rank, *rest)

    monkeypatch.setattr(group, "make_backend", make_backend)
    with Pair(address, {"w": torch.zeros(2)}, transport="gloo", timeout=120) as pair, pytest.raises(CrosscardError):
        pair.sync({"w": torch.ones(2)})
    wait_until(lambda: all(each.name != "crosscard-abandonable" for each in set(threading.enumerate()) - before), 10)
