"""Syncs many versions between two processes, and checks that memory, descriptors and threads stay flat.

    python benchmarks/soak.py --syncs 10000 [--device cuda] [--transport gloo]

Versions alternate between a mapping and a stream, one in 50 changes every value, and one in 200 follows a failed
stream, and so a new connection. The receiver compares every version bit for bit.
"""

import argparse
import contextlib
import json
import multiprocessing
import sys
import tempfile
import time
from collections import Counter

import psutil
import torch

from crosscard import PeerLostError, Receiver, Sender

ROWS, WORDS = 8, 100_000
FAIL_EVERY = 200
SAMPLES = 10
ALLOWED_GROWTH = {"rss_mib": 16, "card_mib": 0, "descriptors": 0, "threads": 0}


class Versions:
    """The same sequence of weights in both processes."""

    def __init__(self, device):
        self.words = torch.arange(ROWS * WORDS, device=device).to(torch.int16).view(ROWS, WORDS)
        self.weights = {f"w{n}": row.view(torch.bfloat16) for n, row in enumerate(self.words)}

    def advance(self, step):
        self.words[:, step % 97 :: 97 if step % 50 else 1] += 1


def sample(device):
    process = psutil.Process()
    return {
        "rss_mib": round(process.memory_info().rss / 2**20, 1),
        "card_mib": 0 if device == "cpu" else round(torch.accelerator.memory_allocated(device) / 2**20),
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
    }


def run(options, device, sync):
    """Call `sync` for each step, and take samples midway between reconnections."""
    torch.set_num_threads(1)
    samples, every = [], max(1, options.syncs // SAMPLES // FAIL_EVERY) * FAIL_EVERY
    for step in range(1, options.syncs + 1):
        sync(step)
        if step > FAIL_EVERY and step % every == every - FAIL_EVERY // 2:  # the first connections warm the allocators
            samples.append({"syncs": step, **sample(device)})
    return samples


def receive(address, options, results):
    device = options.receiver_device or options.device
    held, expected = Versions(device), Versions(device)
    held.words.zero_()

    def sync(step):
        try:
            version = receiver.receive().version
        except PeerLostError:  # seen only when the failure comes during the call
            if step % FAIL_EVERY:
                raise
            version = receiver.receive().version
        expected.advance(step)
        if version != step or not torch.equal(held.words, expected.words):
            sys.exit(f"Version {version} is not the sender's version {step}.")

    with Receiver(address, held.weights) as receiver:
        results.send(run(options, device, sync))


def send(address, options, modes):
    versions = Versions(options.device)

    def failing():
        yield next(iter(versions.weights.items()))
        raise KeyError("a planned failure")

    def sync(step):
        versions.advance(step)
        if step % FAIL_EVERY == 0:
            with contextlib.suppress(KeyError):
                sender.send(failing())
        report = sender.send(iter(versions.weights.items()) if step % 2 else versions.weights)
        modes["repaired" if report.repaired else report.mode] += 1

    with Sender(address, transport=options.transport, delta=True) as sender:
        return run(options, options.device, sync)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--syncs", type=int, default=10_000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--receiver-device", help="by default, the sender's")
    parser.add_argument("--transport", default="shm")
    options = parser.parse_args()
    if options.syncs < 5 * FAIL_EVERY // 2:
        parser.error(f"--syncs must be at least {5 * FAIL_EVERY // 2}, for two samples")
    spawn, modes, started = multiprocessing.get_context("spawn"), Counter(), time.monotonic()
    results, theirs = spawn.Pipe()
    with tempfile.TemporaryDirectory(prefix="cc-") as folder:
        child = spawn.Process(target=receive, args=(f"{folder}/sync", options, theirs), daemon=True)
        child.start()
        theirs.close()
        samples = {"sender": send(f"{folder}/sync", options, modes), "receiver": results.recv()}
        child.join(60)
    growth = {
        side: {key: round(max(row[key] for row in rows) - rows[0][key], 1) for key in ALLOWED_GROWTH}
        for side, rows in samples.items()
    }
    flat = all(side[key] <= allowed for side in growth.values() for key, allowed in ALLOWED_GROWTH.items())
    summary = {**vars(options), "seconds": round(time.monotonic() - started), "modes": modes, "flat": flat}
    print(json.dumps({**summary, "growth": growth, "samples": samples}, indent=2))
    return int(not flat or child.exitcode != 0 or "repaired" in modes)


if __name__ == "__main__":
    sys.exit(main())
