"""A role that syncs for ever, and says which version it holds: `syncing.py trainer|server dense|delta`."""

import itertools
import os
import sys

import torch

from crosscard import Receiver, Sender

role, mode = sys.argv[1:]
weights = {"w": torch.zeros(4_000_000, dtype=torch.int16)}
print("pid", os.getpid())
if role == "trainer":
    with Sender(os.environ["CROSSCARD_ADDRESS"], delta=mode == "delta") as sender:
        for step in itertools.count():
            weights["w"][step % 100 :: 100] += 1
            sender.send(weights)
with Receiver(os.environ["CROSSCARD_ADDRESS"], weights) as receiver:
    while report := receiver.receive():
        assert weights["w"].sum() == report.version * 40_000
        print("holds", report.mode, report.version)
