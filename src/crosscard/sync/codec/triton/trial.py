"""Tries the kernels against the reference, before any weights depend on them, and times them."""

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
