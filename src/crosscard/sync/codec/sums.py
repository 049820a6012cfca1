"""Checksums of tensors where they lie, which show a write that no version counter does."""

from collections.abc import Callable, Sequence
from operator import attrgetter

import numpy as np
import torch

from crosscard.link.waiting import Waiter
from crosscard.sync.codec import kernel_fault
from crosscard.sync.codec.interface import Writer
from crosscard.sync.codec.placed import Placed
from crosscard.sync.device import Device, Event, reached
from crosscard.sync.flat import bytes_of, flat, pad
from crosscard.sync.format.checksum import Totals, block_keys, block_sums
from crosscard.sync.format.image import BLOCK, blocks_in
from crosscard.sync.format.region import Region
from crosscard.sync.weights import device_of

_HOST_STEP = 32 * BLOCK
_CARD_STEP = 512 * BLOCK
_SPIN_SECONDS = 0.05
_READERS = (torch.Tensor.data_ptr, attrgetter("nbytes"), torch.Tensor.is_contiguous)


class TensorSums:
    """Sums one list of tensors again and again. It keeps none of them alive, so they may be offloaded in between.

    A sum changes with its tensor's bytes, and with the sizes and devices of those before it.
    """

    def __init__(self, timeout: float) -> None:
        self._waiter = Waiter(timeout)
        self._waiter.spin = _SPIN_SECONDS
        self._places: object = None
        self._on_card: list[int] = []
        self._others: list[int] = []
        self._kernel: tuple[Device, Writer, int] | None = None

    def start(self, tensors: Sequence[torch.Tensor]) -> Callable[[], Totals]:
        """Set a card to work. What is returned gives the sums; leave the tensors alone until it has."""
        with torch._C.DisableTorchFunctionSubclass():
            if (places := [list(map(read, tensors)) for read in _READERS]) != self._places:
                self._lay_out(tensors)
                self._places = places
        if self._kernel:
            device, writer, blocks = self._kernel
            with device.current():
                writer.measure(0, blocks)

        def finish() -> Totals:
            totals = np.zeros(len(tensors), np.uint64)
            totals[self._others] = [_sum(tensors[index]) for index in self._others]
            if self._kernel:
                with self._kernel[0].current():
                    totals[self._on_card] = self._kernel[1].totals(self._wait)
            return totals

        return finish

    def _wait(self, event: Event) -> None:
        self._waiter.until(lambda: reached(event), "the trainer's card")

    def _lay_out(self, tensors: Sequence[torch.Tensor]) -> None:
        where = device_of(tensors)
        usable = where.type != "cpu" and kernel_fault(where, "sender") is None
        self._on_card, self._others, self._kernel = [], [], None
        for index, tensor in enumerate(tensors):
            quick = usable and tensor.device == where and tensor.is_contiguous() and tensor.numel() > 0
            (self._on_card if quick else self._others).append(index)
        if not self._on_card:
            return
        from crosscard.sync.codec.triton.writer import FusedWriter

        regions, blocks, nowhere = [], 0, torch.empty(0)  # from which a region's base is its address
        for index in self._on_card:
            tensor = tensors[index]
            regions.append(Placed(index, Region(blocks * BLOCK, tensor.data_ptr(), (), tensor.nbytes), nowhere))
            blocks += blocks_in(tensor.nbytes)
        device = Device(where)
        with device.current():
            self._kernel = device, FusedWriter(regions, device), blocks


def _sum(tensor: torch.Tensor) -> np.uint64:
    if not tensor.numel():
        return np.uint64(0)
    with torch._C.DisableTorchFunctionSubclass():
        data = bytes_of(tensor.detach().contiguous())
    whole, step = len(data) // BLOCK * BLOCK, _HOST_STEP if tensor.is_cpu else _CARD_STEP
    tail = flat(torch.empty(BLOCK, dtype=torch.uint8, device=tensor.device))
    pad(tail, data[whole:])
    pieces = (data[start : min(start + step, whole)] for start in range(0, whole, step))
    if not tensor.is_cpu:  # where a view as 32-bit lanes must be aligned
        pieces = (piece.clone() for piece in pieces)
    sums = np.concatenate([*map(block_sums, pieces), block_sums(tail)])
    return np.uint64((sums * block_keys(len(sums))).sum())
