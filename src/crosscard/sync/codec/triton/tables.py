"""What the encoding kernels need to know of an image, on the card, and what they leave there."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch

from crosscard.sync.codec.interface import Sink
from crosscard.sync.codec.tensor_bytes import is_plain
from crosscard.sync.codec.triton import kernels
from crosscard.sync.codec.triton.launch import Launcher, Options, in_triton, settings_for
from crosscard.sync.codec.triton.totals import CardTotals
from crosscard.sync.codec.with_codes import WithCodes
from crosscard.sync.device import Device, Event
from crosscard.sync.format.finite import exponent_bits
from crosscard.sync.format.frames import SLOT_BLOCKS
from crosscard.sync.format.image import BLOCK, Image
from crosscard.sync.messages import Frame

AS_IS: int = kernels.AS_IS.value
_CASTS: dict[tuple[torch.dtype, torch.dtype], int] = {
    (torch.float32, torch.bfloat16): kernels.FLOAT32.value,
    (torch.float32, torch.float16): kernels.FLOAT32.value,
    (torch.bfloat16, torch.float16): kernels.BFLOAT16.value,
}

CanCast = Callable[[torch.dtype, bool], bool]
"""Whether the kernels may cast to this dtype, and with True look up codes. It is asked when a tensor first needs it."""


class Place(NamedTuple):
    """Where and how an entry is read by a launch that has no stage."""

    address: int = 0
    source: int = AS_IS
    table: int = 0


class Kernels(NamedTuple):
    """The two encoding kernels, compiled to cast to one dtype and perhaps look up codes, or to do neither."""

    encode: Launcher
    gather: Launcher
    constants: tuple[object, bool]
    """Their last arguments."""


@cache
def _kernels(where: torch.device, to: torch.dtype, coded: bool) -> Kernels:
    """Every image shares the trial's, so a stage of another dtype, which the kernels ignore, compiles nothing."""
    settings = settings_for(where)
    warps = (settings.encode, settings.gather) if to == torch.uint16 else (settings.casting,) * 2
    options: list[Options] = [settings.for_codes() if coded else {"num_warps": each} for each in warps]
    return Kernels(Launcher(kernels.encode, options[0]), Launcher(kernels.gather, options[1]), (in_triton(to), coded))


class Tables:
    """An image's rows for `kernels.gather` and `kernels.encode`, their launchers, and the sums and flags they make."""

    def __init__(self, image: Image, device: Device, can_cast: CanCast) -> None:
        self.image, self.device, self._can_cast = image, device, can_cast
        sizes = {to: sum(entry.nbytes for entry in image.entries if entry.dtype == to) for _, to in _CASTS}
        self._to = max(sizes, key=sizes.__getitem__)
        self.plain, self.casting = (_kernels(device.where, to, False) for to in (torch.uint16, self._to))
        self.owners = device.table(np.repeat(np.arange(len(image.entries), dtype=np.int32), np.diff(image.starts)))
        self.point_at([Place()] * len(image.entries))
        self.totals = CardTotals(image.starts, device)
        self.nothing = device.empty(16)
        """For an argument that a launch does not use."""
        self._on_host = device.host_empty(self.entries.numel(), torch.int64).view(self.entries.shape)

    def source_of(self, index: int, tensor: torch.Tensor) -> int | None:
        """How the kernels read this entry's tensor where it lies, if they can."""
        return self._source(tensor, self.image.entries[index].dtype, self.image.sizes[index], False)

    def place_of(self, index: int, tensors: Mapping[str, torch.Tensor]) -> Place | None:
        """The same for an entry of tensors that stay put."""
        name = self.image.entries[index].name
        if not (look_up := tensors.look_ups.get(name) if isinstance(tensors, WithCodes) else None):
            source = self.source_of(index, tensors[name])
            return None if source is None else Place(tensors[name].data_ptr(), source)
        if not (tensor := tensors[look_up.piece.name]).is_contiguous():
            return None
        source = self._source(values := look_up.piece.of(tensor), look_up.to, self.image.sizes[index], True)
        return None if source is None else Place(values.data_ptr(), source, look_up.table.data_ptr())

    def kernels_for(self, stage_first: int) -> Kernels:
        """For blocks that are read from a stage of the image's bytes, or with a negative `stage_first`, in place."""
        return self._in_place if stage_first < 0 else self.plain

    def point_at(self, places: Sequence[Place]) -> None:
        addresses, sources, tables = zip(*places, strict=True) if places else ((), (), ())
        self._in_place = self.casting if any(sources) else self.plain
        if any(tables):
            self._in_place = _kernels(self.device.where, self._to, True)
        exponents = [exponent_bits(entry.dtype) for entry in self.image.entries]
        columns = addresses, self.image.starts, self.image.sizes, exponents, sources, tables, repeat(0)
        self.entries = self.device.table(np.array(list(zip(*columns, strict=False)), dtype=np.uint64))

    def send_dense(
        self, blocks: range, stage: torch.Tensor, stage_first: int, snapshot: torch.Tensor | None, sink: Sink
    ) -> None:
        """Ship these blocks whole, and copy them to `snapshot`, which starts with the first."""
        _, gather, constants = self.kernels_for(stage_first)
        for first in blocks[::SLOT_BLOCKS]:
            count, slot = min(SLOT_BLOCKS, blocks.stop - first), sink.acquire()
            kept = self.nothing if snapshot is None else snapshot[(first - blocks.start) * BLOCK :]
            source = self.entries, self.owners, stage, stage_first
            keep = int(snapshot is not None)
            gather(count, *source, kept, self.totals.sums, sink.buffers[slot], first, keep, AS_IS, *constants)
            sink.ship(Frame(slot, "dense", first, count, count * BLOCK), self.device.record_event())

    def clear_flags(self) -> None:
        with torch.inference_mode():  # in which the table may have been made
            self.entries[:, -1].zero_()

    def fetch(self, flags: bool) -> None:
        """Bring down the totals, and if asked the flags, once the kernels launched so far have run."""
        if flags:
            self._on_host.copy_(self.entries, non_blocking=True)
        self.totals.start()

    def flagged(self, wait: Callable[[Event], None]) -> tuple[str, ...]:
        """The entries in which a value that is not finite had been seen at the last `fetch`."""
        wait(self.totals.done)
        return tuple(self.image.entries[index].name for index in self._on_host.numpy()[:, -1].nonzero()[0])

    def _source(self, tensor: torch.Tensor, to: torch.dtype, size: int, coded: bool) -> int | None:
        own = tensor.dtype
        if not is_plain(tensor, own, self.device.where) or (size | tensor.data_ptr()) % 16:
            return None
        source = AS_IS if own == to else _CASTS.get((own, to))
        if source is None or (own == to and not coded):
            return source
        return source if to == self._to and self._can_cast(to, coded) else None
