"""A sender and its receivers within one process, and tensors to give them."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import torch

from crosscard import Receiver, Sender


def raw(tensor):
    plain = torch.empty(tensor.shape, dtype=tensor.dtype)
    if tensor.element_size() <= 8 and not tensor.is_conj():
        integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
        plain.view(integer).copy_(tensor.detach().view(integer))
    else:
        plain.copy_(tensor.detach())
    return plain.reshape(-1).view(torch.uint8)


def assert_same(sent, held):
    assert held, "nothing to compare"
    for name, tensor in held.items():
        assert torch.equal(raw(sent[name].to(tensor.dtype)), raw(tensor)), name


def noise(shape, dtype=torch.bfloat16, device="cpu", seed=0):
    """Random bit patterns, so NaNs with payloads, infinities and -0.0 all occur."""
    count = torch.Size(shape).numel() * dtype.itemsize
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(0, 2 if dtype == torch.bool else 256, (count + 16,), dtype=torch.uint8, generator=generator)
    return data.to(device)[:count].view(dtype).view(shape)


def nudge(tensors, share, seed=0):
    """Change a share of the 16-bit words of contiguous tensors, and return how many."""
    generator, count = torch.Generator().manual_seed(seed), 0
    for tensor in tensors.values():
        words = tensor.detach().view(-1).view(torch.int16)
        flips = torch.rand(len(words), generator=generator) < share
        words ^= flips.to(words.device, torch.int16)
        count += int(flips.sum())
    return count


def model(device="cpu", seed=0):
    shapes = {"embed": (300, 257), "q": (64, 64), "bias": (5,), "down": (128, 1000)}
    return {name: noise(shape, device=device, seed=seed + n) for n, (name, shape) in enumerate(shapes.items())}


class Pair:
    def __init__(self, address, *targets, timeout=30, **options):
        self.stack = contextlib.ExitStack()
        self.threads = self.stack.enter_context(ThreadPoolExecutor(16))
        self.address, self.timeout, self.token = address, timeout, options.get("token")
        self.sender = self.stack.enter_context(Sender(address, len(targets), timeout=timeout, **options))
        self.receivers = []
        for target in targets:
            self.add(target)

    def add(self, target):
        self.receivers.append(self.stack.enter_context(Receiver(self.address, target, self.timeout, token=self.token)))

    def sync(self, weights, manifest=None):
        """The sender's report. What each receiver returned or raised is left in `outcomes`."""
        futures = [self.threads.submit(receiver.receive) for receiver in self.receivers]
        try:
            return self.sender.send(weights, manifest)
        finally:
            self.outcomes = [future.exception(60) or future.result() for future in futures]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stack.close()
