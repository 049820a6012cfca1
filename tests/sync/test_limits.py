"""A process with no file descriptors left, and a manifest that no message can hold."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from crosscard import CrosscardError, Receiver, ResourceError, Sender, UsageError
from crosscard.link.channel import MAX_MESSAGE
from crosscard.sync.format.manifest import MAX_MANIFEST, MAX_NAME
from tests.ports import free_port
from tests.sync.crowded import only_free
from tests.sync.pairs import Pair, assert_same, model


@pytest.fixture(scope="module")
def crowded(pytestconfig):
    command = [sys.executable, "-m", "tests.sync.crowded"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, **pipes) as process, ThreadPoolExecutor(2) as threads:

        def attempt(role, transport, address, free):
            weights = {"w": torch.zeros(4)}
            with Receiver(address, weights) if role == "sender" else Sender(address, transport=transport) as peer:
                syncing = threads.submit(peer.receive) if role == "sender" else threads.submit(peer.send, weights)
                print(role, transport, address, free, file=process.stdin)
                outcome = threads.submit(process.stdout.readline).result(100).strip()
            assert isinstance(syncing.exception(60), CrosscardError | None)
            return outcome

        yield attempt
        process.kill()


@pytest.mark.parametrize("role", ["sender", "receiver"])
@pytest.mark.parametrize(
    ("transport", "tcp", "counts"),
    [
        ("shm", False, range(8)),
        ("gloo", False, [8, 12, 40]),
        pytest.param("shm", True, range(8), marks=pytest.mark.slow),
        pytest.param("tls", True, range(41), marks=pytest.mark.slow),
        pytest.param("gloo", True, range(41), marks=pytest.mark.slow),
    ],
)
def test_too_few_descriptors_are_named(crowded, address, role, transport, tcp, counts):
    outcomes = []
    for free in counts:
        outcomes.append(crowded(role, transport, f"tcp://localhost:{free_port()}" if tcp else address, free))
        if outcomes[-1] == "synced":
            break
        assert outcomes[-1].startswith("ResourceError") and "`ulimit -n`" in outcomes[-1], free
    assert len(outcomes) > 1 and outcomes[-1] == "synced"


def test_the_sync_after_a_shortage_works(address):
    held = model(seed=50)
    with Pair(address, held) as pair:
        with only_free(0), pytest.raises(ResourceError, match="file descriptors"):
            pair.sender.send(model())
        pair.sync(model())
    assert_same(model(), held)


def test_an_oversized_manifest_is_refused_with_no_receiver(address):
    assert MAX_MANIFEST < MAX_MESSAGE
    names = [f"{number:\N{GRINNING FACE}>{MAX_NAME}}" for number in range(MAX_MESSAGE // (4 * MAX_NAME - 20))]
    with Sender(address, timeout=0.05) as sender, pytest.raises(UsageError, match=r"take [\d,]+ bytes, and the limit"):
        sender.send(((name, torch.ones(())) for name in names), [(name, torch.float32, ()) for name in names])
