"""Tries the kernels against the reference, before any weights depend on them."""

from collections.abc import Callable

import numpy as np
import torch

from crosscard.sync.codec.baseline import Snapshot
from crosscard.sync.codec.cpu.encoder import TorchEncoder
from crosscard.sync.codec.cpu.writer import TorchWriter
from crosscard.sync.codec.interface import Encoder, Job, Writer
from crosscard.sync.codec.placed import Placed, place
from crosscard.sync.codec.recorder import Recorder
from crosscard.sync.codec.triton.encoder import FusedEncoder
from crosscard.sync.codec.triton.look_up import look_up
from crosscard.sync.codec.triton.writer import FusedWriter
from crosscard.sync.device import Device
from crosscard.sync.format.image import Image
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.format.route import Route

_IMAGE = Image([TensorSpec("straight", torch.int16, (72, 80)), TensorSpec("turned", torch.int16, (72, 80))])


def encoder_agrees(device: Device) -> bool:
    cpu = Device("cpu")
    return _round_trip(FusedEncoder(_IMAGE, device), cpu, lambda regions: TorchWriter(_IMAGE, regions, cpu, None))


def writer_agrees(device: Device) -> bool:
    return _round_trip(TorchEncoder(_IMAGE, Device("cpu")), device, lambda regions: FusedWriter(regions, device))


def casts_agree(device: Device, to: torch.dtype) -> bool:
    """Whether the encoder casts as torch does on this device, in a dense version and in a delta."""
    values = awkward_values(to).to(device.where)
    image = Image([TensorSpec(name, to, tuple(values.shape)) for name in ("wide", "narrow", "same")])
    held = torch.empty(3, len(values), dtype=to, device="cpu")
    routes = [Route.whole(entry.name, tensor) for entry, tensor in zip(image.entries, held, strict=True)]
    writer = TorchWriter(image, place(routes, image, {"wide": 0, "narrow": 1, "same": 2}), Device("cpu"), None)
    encoder = FusedEncoder(image, device, lambda dtype: True)
    sink, snapshot = Recorder(device), Snapshot(device.empty(image.padded))
    for job, wide in (Job(snapshot), values), (Job(snapshot, compare=True, limit=1.0), -values):
        weights = {"wide": wide, "narrow": wide.bfloat16(), "same": wide.to(to)}
        sink.clear()
        encoder.encode_resident(weights, weights, sink, job)
        expected = encoder.totals(sink)
        for frame, payload in sink.frames:
            writer.write(frame, payload.cpu(), measure=True)
        cast = torch.stack([tensor.to(to) for tensor in weights.values()]).cpu()
        if not (np.array_equal(writer.totals(sink.wait), expected) and _same_bits(held, cast)):
            return False
    return True


def look_up_agrees(device: Device, source: torch.dtype, to: torch.dtype) -> bool:
    values = awkward_values(to).to(device.where, source)
    table = device.table(np.random.default_rng(0).integers(0, 256, 1 << 16, dtype=np.uint8))
    out = device.empty(len(values))
    look_up(values, to, table, out)
    return torch.equal(out, table[values.to(to).view(torch.int16).int()])


def awkward_values(to: torch.dtype, step: int = 37) -> torch.Tensor:
    """Every `step`th value of `to` and its extremes, as float32, with the tie above each and that tie's neighbours."""
    end = int(torch.tensor(torch.inf, dtype=to, device="cpu").view(torch.int16))
    words = np.unique([*range(0, end, step), *range(4), *range(end - 4, end)]).astype(np.int16)
    low, high = (torch.from_numpy(each).view(to).double().numpy() for each in (words, words + 1))
    high[-1] = 2 * low[-1] - low[-2]  # where the next would be, in place of infinity
    ties = ((low + high) / 2).astype(np.float32)
    near = np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(np.inf))
    values = np.concatenate([low.astype(np.float32), ties, *near, np.array([np.inf, 3e38, 1e-45], np.float32)])
    return torch.from_numpy(np.resize(values, -(-len(values) // 16) * 16))


def _same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(one.view(torch.int16), other.view(torch.int16))


def _round_trip(encoder: Encoder, device: Device, make_writer: Callable[[list[Placed]], Writer]) -> bool:
    """Whether a dense version and both kinds of delta arrive exactly, with equal checksums."""
    random = np.random.default_rng(0)
    values = random.integers(-(2**15), 2**15, (2, 72, 80), dtype=np.int16)
    held = [device.empty(72 * 80, torch.int16).view(72, 80), device.empty(72 * 80, torch.int16).view(80, 72).T]
    routes = [Route.whole(entry.name, tensor) for entry, tensor in zip(_IMAGE.entries, held, strict=True)]
    writer = make_writer(place(routes, _IMAGE, {"straight": 0, "turned": 1}))
    sink, snapshot = Recorder(encoder.device), Snapshot(encoder.device.empty(_IMAGE.padded))
    for job in Job(snapshot), Job(snapshot, compare=True), Job(snapshot, compare=True, xor=True):
        values[random.random(values.shape) < 0.1] ^= -12345
        sink.clear()
        encoder.encode(enumerate(torch.from_numpy(values).to(encoder.device.where)), sink, job)
        expected = encoder.totals(sink)
        for frame, payload in sink.frames:
            writer.write(frame, payload.to(device.where), measure=True)
        same_sums = np.array_equal(writer.totals(sink.wait), expected)
        if not (same_sums and np.array_equal(torch.stack(held).cpu().numpy(), values)):
            return False
    return True
