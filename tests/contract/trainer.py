"""A trainer that is killed in its second sync."""

import os
import signal

import torch

from tests.vllm.doomed_trainer import interrupted, manifest


def backwards(weights):
    """Out of order, each tensor takes a frame, so even a tiny model's first are written before its last is sent."""
    return dict(reversed(weights.items()))


def run(connect, path, stage_mb):
    os.environ["CROSSCARD_STAGE_MB"] = str(stage_mb)
    first, second = torch.load(path)
    sync = connect()
    sync.send(first)
    sync.send(interrupted(backwards(second), 0.9, lambda: os.kill(os.getpid(), signal.SIGKILL)), manifest(second))
