"""A receiver in a process of its own, driven by lines of JSON."""

import hashlib
import json
import os
import select
import subprocess
import sys

import torch

from crosscard import CrosscardError, Receiver
from tests.sync.pairs import model, raw


def digest(weights):
    total = hashlib.sha256()
    for tensor in weights.values():
        total.update(raw(tensor).numpy())
    return total.hexdigest()


class Remote:
    def __init__(self, address, device="cpu", env=None):
        command = [sys.executable, "-m", "tests.sync.remote", address, device]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        self.process = subprocess.Popen(command, env={**os.environ, **(env or {})}, cwd=root, **pipes)

    def tell(self, verb, **arguments):
        self.process.stdin.write(json.dumps({"verb": verb, **arguments}).encode() + b"\n")

    def answer(self):
        assert select.select([self.process.stdout], [], [], 120)[0], "the receiver did not answer"
        return json.loads(self.process.stdout.readline())

    def ask(self, verb, **arguments):
        self.tell(verb, **arguments)
        return self.answer()

    def finish(self):
        try:
            self.process.communicate(timeout=30)
        finally:
            self.process.kill()
        return self.process.returncode


def serve(address, device):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print too
    weights, receiver = {}, None
    for request in map(json.loads, sys.stdin):
        answer = {}
        if request["verb"] == "hold":
            if receiver:
                receiver.close()
            large = {"large": torch.empty(70_000_001, dtype=torch.bfloat16, device=device)}
            weights = large if request["layout"] == "large" else model(device, seed=99)
            receiver = Receiver(address, weights)
        elif request["verb"] == "spoil":
            weights[request["name"]].view(-1).view(torch.int16)[7] ^= 1
        else:
            try:
                answer = {"version": receiver.receive().version, "digest": digest(weights)}
            except CrosscardError as error:
                answer = {"kind": type(error).__name__, "error": str(error)}
        print(json.dumps(answer), file=answers)
    receiver.close()


if __name__ == "__main__":
    serve(*sys.argv[1:])
