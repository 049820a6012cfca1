"""Versions of a model that differ in every tensor, and a trainer that meets a fault while sending one."""

import os
import signal
import threading

import torch

from crosscard import VLLMSync

VERSIONS = 3


def version(path, number):
    """The weights saved at `path`, with one value in 32 halved: few enough for a delta, and plain in any output."""
    weights = torch.load(path, mmap=True)
    for tensor in weights.values():
        tensor.view(-1)[number::32] *= 0.5
    return weights


def manifest(weights):
    return [(name, tensor.dtype, tensor.shape) for name, tensor in weights.items()]


def interrupted(weights, share, fault):
    """Streams `weights`, and calls `fault` after that share of them."""
    for index, item in enumerate(weights.items()):
        if index == int(share * len(weights)):
            fault()
        yield item


def run(url, address, path, first, mode, fault, share, timeout, stage_mb):
    """Dies, or freezes, in its first sync (`dense`) or in the one after (`delta`)."""
    os.environ["CROSSCARD_STAGE_MB"] = str(stage_mb)
    sync = VLLMSync(url, address=address, delta=True, timeout=timeout)
    if mode == "delta":
        sync.send(version(path, first))
    weights = version(path, (first + 1) % VERSIONS)
    if fault == "timed kill":  # reaches the pause, the checksum and the resume as well
        threading.Timer(share, os.kill, (os.getpid(), signal.SIGKILL)).start()
        sync.send(weights)
    else:
        number = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[fault]
        sync.send(interrupted(weights, share, lambda: os.kill(os.getpid(), number)), manifest(weights))
