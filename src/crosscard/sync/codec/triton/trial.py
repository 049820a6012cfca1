"""Tries the kernels against the reference, before any weights depend on them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch

from crosscard.sync.codec.baseline import Snapshot
from crosscard.sync.codec.cpu.encoder import TorchEncoder
from crosscard.sync.codec.cpu.writer import TorchWriter
from crosscard.sync.codec.interface import Encoder, Job, Sink
from crosscard.sync.codec.placed import place
from crosscard.sync.codec.recorder import Recorder
from crosscard.sync.codec.triton.encoder import FusedEncoder
from crosscard.sync.codec.triton.look_up import look_up
from crosscard.sync.codec.triton.writer import FusedWriter
from crosscard.sync.codec.with_codes import LookUp, WithCodes
from crosscard.sync.device import Device
from crosscard.sync.format.coding import TABLE, Piece
from crosscard.sync.format.image import Image
from crosscard.sync.format.manifest import TensorSpec
from crosscard.sync.format.route import Route

_IMAGE = Image([TensorSpec("straight", torch.int16, (72, 80)), TensorSpec("turned", torch.int16, (72, 80))])
_CPU = Device("cpu")

Version = tuple[Callable[[Sink, Job], object], Sequence[torch.Tensor]]
"""The call that encodes it, and what each entry must then hold."""


def encoder_agrees(device: Device) -> bool:
    return _words_arrive(FusedEncoder(_IMAGE, device), _CPU, fused_writer=False)


def writer_agrees(device: Device) -> bool:
    return _words_arrive(TorchEncoder(_IMAGE, _CPU), device, fused_writer=True)


def casts_agree(device: Device, to: torch.dtype, coded: bool = False) -> bool:
    """Whether the encoder casts as torch does on this device, and if `coded`, looks up the codes of what it casts."""
    values, table = awkward_values(to).to(device.where), _table(device)
    names, size = ("wide", "narrow", "same"), len(values)
    look_ups = {f"{name} codes": LookUp(Piece(name, (size,), (1,), 0), to, table) for name in names if coded}
    entries = [TensorSpec(name, torch.uint8 if name in look_ups else to, (size,)) for name in (*names, *look_ups)]

    def version(wide: torch.Tensor) -> Version:
        weights = dict(zip(names, (wide, wide.bfloat16(), wide.to(to)), strict=True))
        cast = [tensor.to(to) for tensor in weights.values()]
        codes = [table[each.view(torch.int16).int()] for each in cast if coded]
        return partial(encoder.encode_resident, WithCodes(weights, look_ups), weights), cast + codes

    encoder = FusedEncoder(Image(entries), device, lambda dtype, coded: True)
    held = [_CPU.empty(size, entry.dtype) for entry in entries]
    return _round_trip(encoder, held, map(version, (values, -values)), fused_writer=False)


def look_up_agrees(device: Device, to: torch.dtype, source: torch.dtype) -> bool:
    values, table = awkward_values(to).to(device.where, source), _table(device)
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


def _table(device: Device) -> torch.Tensor:
    return device.table(np.random.default_rng(0).integers(0, 256, TABLE, dtype=np.uint8))


def _words_arrive(encoder: Encoder, device: Device, fused_writer: bool) -> bool:
    """As a stream, which takes the kernels through a stage and their marks too."""
    random = np.random.default_rng(0)
    values = random.integers(-(2**15), 2**15, (2, 72, 80), dtype=np.int16)
    held = [device.empty(72 * 80, torch.int16).view(72, 80), device.empty(72 * 80, torch.int16).view(80, 72).T]

    def version() -> Version:
        values[random.random(values.shape) < 0.1] ^= -12345
        tensors = list(torch.from_numpy(values).to(encoder.device.where))
        return partial(encoder.encode, enumerate(tensors)), tensors

    return _round_trip(encoder, held, (version() for _ in range(3)), fused_writer)


def _round_trip(
    encoder: Encoder, held: Sequence[torch.Tensor], versions: Iterable[Version], fused_writer: bool
) -> bool:
    """Whether a dense version and then each kind of delta arrive exactly in `held`, with equal checksums."""
    image, device = encoder.image, Device(held[0].device)
    routes = [Route.whole(entry.name, tensor) for entry, tensor in zip(image.entries, held, strict=True)]
    regions = place(routes, image, {name: index for name, (index,) in image.indices.items()})
    writer = FusedWriter(regions, device) if fused_writer else TorchWriter(image, regions, device, None)
    sink, snapshot = Recorder(encoder.device), Snapshot(encoder.device.empty(image.padded))
    for number, (encode, expected) in enumerate(versions):
        sink.clear()
        encode(sink, Job(snapshot, compare=number > 0, xor=number > 1, limit=1.0))
        sums = encoder.totals(sink)
        for frame, payload in sink.frames:
            writer.write(frame, payload.to(device.where), measure=True)
        if not (np.array_equal(writer.totals(sink.wait), sums) and all(map(_same_bits, held, expected))):
            return False
    return True


def _same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(*(each.cpu().contiguous().view(torch.uint8) for each in (one, other)))
