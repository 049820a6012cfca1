"""One side of a sync, in a process with few descriptors left. Each line of input is `ROLE TRANSPORT ADDRESS FREE`."""

import contextlib
import os
import resource
import sys

import torch

from crosscard import Receiver, Sender


@contextlib.contextmanager
def only_free(count):
    before, taken = resource.getrlimit(resource.RLIMIT_NOFILE), []
    # With only the standard streams allowed, none comes free when another test's thread closes its own.
    limit = max(map(int, os.listdir("/proc/self/fd"))) + 100 if count else 3
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(count):
        os.close(taken.pop())
    try:
        yield
    finally:
        for descriptor in taken:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def sync(role, transport, address):
    weights = {"w": torch.ones(4)}
    if role == "sender":
        with Sender(address, transport=transport, timeout=20) as sender:
            sender.send(weights)
    else:
        with Receiver(address, weights, timeout=20) as receiver:
            receiver.receive()


if __name__ == "__main__":
    for *arguments, free in map(str.split, sys.stdin):
        try:
            with only_free(int(free)):
                sync(*arguments)
            print("synced", flush=True)
        except Exception as error:
            print(type(error).__name__, repr(str(error)), flush=True)
