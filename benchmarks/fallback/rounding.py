"""The transformation, which no route can follow, and how the two sides compare its result."""

import hashlib

import torch

VARIABLE = "BENCHMARK_ROUNDED_LAYER"


def rounded(weight):
    return (weight * 256).round() / 256


def digest(weight):
    return hashlib.sha256(weight.cpu().view(torch.int16).numpy()).hexdigest()
