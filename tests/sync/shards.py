"""Targets that hold weights as a server does: fused, sharded, transposed, or behind a loader."""

import torch

from crosscard.sync.format.route import Route
from crosscard.sync.receiver.target import Target

SHAPES = {"q": (96, 200), "k": (32, 200), "out": (200, 96), "conv": (200, 64), "norm": (200,)}


class Shard(Target):
    """One of two tensor-parallel workers."""

    replica = "server"

    def __init__(self, rank, device="cpu", dtype=torch.bfloat16):
        self.device, self.rank, self.dtype = torch.device(device), rank, dtype
        shapes = {"qk": (64, 200), "out": (200, 48), "conv": (32, 200), "norm": (200,)}
        self.held = {name: torch.zeros(shape, dtype=dtype, device=device) for name, shape in shapes.items()}
        self.routes = [
            Route("q", rank * 48 * 200, (200, 1), self.held["qk"][:48]),
            Route("k", rank * 16 * 200, (200, 1), self.held["qk"][48:]),
            Route("out", rank * 48, (96, 1), self.held["out"]),
            Route("conv", rank * 32, (1, 64), self.held["conv"]),
            Route.whole("norm", self.held["norm"]),
        ]

    def expected(self, weights):
        def part(name, dim):
            return weights[name].chunk(2, dim)[self.rank]

        qk = torch.cat([part("q", 0), part("k", 0)])
        return {"qk": qk, "out": part("out", 1), "conv": part("conv", 1).T, "norm": weights["norm"]}

    def accept(self, manifest):
        return {spec.name: self.dtype for spec in manifest if spec.name in SHAPES}

    def open(self):
        return self.routes


class Loader(Target):
    def __init__(self, device="cpu"):
        self.device, self.held = torch.device(device), {}

    def accept(self, manifest):
        return {spec.name: spec.dtype for spec in manifest}

    def open(self):
        return None

    def load(self, tensors):
        self.held = dict(tensors)
