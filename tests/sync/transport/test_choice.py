"""Which transport a receiver gets, and that no collective can hang its caller."""

import subprocess
import sys
import textwrap
from pathlib import Path

import msgspec
import pytest

from crosscard import UsageError
from crosscard.sync.device import Device
from crosscard.sync.messages import Location
from crosscard.sync.transport import group
from crosscard.sync.transport.choice import choose_transport
from tests.sync.pairs import Pair, assert_same, model

TRAINER = Location(11, "host", "xpu", "A", ("A", "B"), "")
SERVER = Location(22, "host", "xpu", "B", ("A", "B"), "")
MASKED_TRAINER = Location(11, "host", "xpu", "A", ("A",), "ZE_AFFINITY_MASK=0")
MASKED_SERVER = Location(22, "host", "xpu", "B", ("B",), "ZE_AFFINITY_MASK=1")
OVERRIDE = "CROSSCARD_ALLOW_HIDDEN_PEERS"

moved = msgspec.structs.replace


@pytest.fixture(autouse=True)
def no_override(monkeypatch):
    monkeypatch.delenv(OVERRIDE, raising=False)


@pytest.mark.parametrize(
    ("asked", "sender", "receiver", "local", "chosen"),
    [
        (None, MASKED_TRAINER, MASKED_SERVER, True, "shm"),
        (None, MASKED_TRAINER, MASKED_SERVER, False, "tls"),
        (None, MASKED_TRAINER, moved(MASKED_SERVER, host="other", card="A"), False, "tls"),
        ("xccl", MASKED_TRAINER, moved(MASKED_SERVER, host="other", card="A"), False, "xccl"),
        ("tls", TRAINER, SERVER, True, "tls"),
        (None, TRAINER, moved(SERVER, device="cuda", host="other"), False, "tls"),
        (None, moved(TRAINER, device="cuda"), moved(SERVER, device="cuda", host="other"), False, "tls"),
        ("xccl", TRAINER, SERVER, True, "xccl"),
        ("gloo", MASKED_TRAINER, MASKED_SERVER, True, "gloo"),
        ("nccl", moved(MASKED_TRAINER, device="cuda"), moved(MASKED_SERVER, device="cuda"), True, "nccl"),
    ],
)
def test_the_choice(asked, sender, receiver, local, chosen):
    assert choose_transport(asked, sender, receiver, local) == chosen


@pytest.mark.parametrize(
    ("asked", "sender", "receiver", "words"),
    [
        ("xccl", MASKED_TRAINER, SERVER, r"sender \(process 11, ZE_AFFINITY_MASK=0\).*card B.*--layout index"),
        ("xccl", TRAINER, MASKED_SERVER, r"receiver \(process 22, ZE_AFFINITY_MASK=1\).*card A.*'shm'"),
        ("xccl", TRAINER, moved(MASKED_SERVER, mask="\x1b[2J"), r"22, \\x1b\[2J"),
        ("xccl", TRAINER, moved(SERVER, card="A"), "needs two cards"),
        ("xccl", TRAINER, moved(SERVER, device="cpu"), r"cpu \(the receiver, process 22\)"),
        ("nccl", TRAINER, SERVER, "nccl cannot join weights on xpu"),
        ("shm", TRAINER, SERVER, "cannot reach process 22"),
    ],
)
def test_a_refusal_names_the_process_the_cause_and_the_fix(asked, sender, receiver, words):
    with pytest.raises(UsageError, match=words):
        choose_transport(asked, sender, receiver, local=False)


def test_the_user_may_override_the_refusal(monkeypatch):
    monkeypatch.setenv(OVERRIDE, "1")
    assert choose_transport("xccl", MASKED_TRAINER, MASKED_SERVER, local=True) == "xccl"
    assert choose_transport(None, MASKED_TRAINER, MASKED_SERVER, local=True) == "shm"


def test_both_sides_hear_the_refusal_before_any_group_is_made(address, monkeypatch):
    locations = iter([MASKED_SERVER, MASKED_TRAINER])  # the receiver speaks first
    monkeypatch.setattr(Device, "location", lambda _: next(locations))
    monkeypatch.setattr(group, "make_backend", None)
    held = model(seed=50)
    with Pair(address, held, transport="xccl") as pair, pytest.raises(UsageError, match="xccl could hang"):
        pair.sync(model())
    assert isinstance(pair.outcomes[0], UsageError) and "ZE_AFFINITY_MASK=0" in str(pair.outcomes[0])
    assert_same(model(seed=50), held)


STUCK = """
    import ctypes, sys, time
    import torch
    from crosscard import CrosscardError
    from crosscard.sync.sender import peers
    from crosscard.sync.transport import group
    from tests.sync.pairs import Pair, model

    class Stuck:
        '''A group that hangs as XCCL can: in native code, in the call or in its work, and then in its destructor.'''

        def __init__(self, *_):
            self.calls, self.hangs = 0, hangs

        def broadcast(self, tensors):
            self.calls += 1
            if (self.hangs, self.calls) in [("the first call", 1), ("a later call", 2)]:
                forever()
            return self

        def wait(self):
            if self.hangs == "the first wait":
                forever()

        def is_completed(self):
            return False

        def __del__(self):
            forever()

    def forever(sleep=ctypes.CDLL(None).sleep):
        while True:
            sleep(1000)

    group.make_backend, peers.choose_transport = Stuck, lambda *_: "xccl"
    for hangs in "the first call", "the first wait", "a later call", "later work":
        with Pair(sys.argv[1], model(), timeout=1) as pair:
            try:
                pair.sync(model())
            except CrosscardError as error:
                print(hangs, "|", error, "|", isinstance(pair.outcomes[0], CrosscardError), flush=True)
    sys.exit(7)
"""


@pytest.mark.slow
def test_a_collective_that_never_returns_gives_an_error_and_the_process_can_exit(address):
    command = [sys.executable, "-c", textwrap.dedent(STUCK), address]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=200)
    lines = done.stdout.splitlines()
    assert (done.returncode, len(lines)) == (7, 4), done.stdout + done.stderr
    assert all("Waited 1 s" in line and line.endswith("True") for line in lines), lines
