"""Frames: each carries a range of the image's blocks, whole or as their changes.

A dense payload is the blocks' bytes. A delta payload is two int32 for each block (the index of its first change and how
many it has), then one uint32 for each change: the word's place in its block in the high half, its value in the low.
A delta with no changes has no payload.
"""

import numpy as np
from numpy.typing import NDArray

from crosscard.errors import ProtocolError
from crosscard.sync.format.image import BLOCK, WORDS
from crosscard.sync.messages import Frame

SLOTS = 6
SLOT_BYTES = 16 << 20
SLOT_BLOCKS = SLOT_BYTES // BLOCK
MAX_DELTA_BLOCKS = 1 << 17

Bytes = NDArray[np.uint8]
Changes = tuple[NDArray[np.int32], NDArray[np.uint16]]
"""Rising word positions, counted from the frame's first block, and a value for each."""


def delta_size(blocks: int, changes: int) -> int:
    return 8 * blocks + 4 * changes if changes else 0


def delta_capacity(blocks: int) -> int:
    return SLOT_BYTES // 4 - 2 * blocks


def check_frame(frame: Frame, image_blocks: int) -> None:
    if frame.kind == "dense":
        sized = frame.size == frame.blocks * BLOCK and not frame.packed
    else:
        whole = frame.size == 0 or (frame.size > 8 * frame.blocks and frame.size % 4 == 0)
        sized = whole and frame.blocks <= MAX_DELTA_BLOCKS and (frame.size > 0 or not frame.packed)
    in_ring = frame.slot < SLOTS and max(frame.size, frame.packed) <= SLOT_BYTES
    if not (sized and in_ring and 0 < frame.blocks <= image_blocks - frame.first):
        raise ProtocolError(
            f"The sender's {frame} does not fit {SLOTS} slots of {SLOT_BYTES} bytes and {image_blocks} blocks. "
            "Check that both sides run the same crosscard."
        )


def write_changes(payload: Bytes, blocks: int, changes: Changes) -> int:
    """Write a delta payload, and return its size."""
    positions, values = changes
    size = delta_size(blocks, len(positions))
    if size:
        bounds = np.searchsorted(positions, np.arange(blocks + 1, dtype=np.int32) * WORDS)
        header = payload[: 8 * blocks].view(np.int32)
        header[0::2], header[1::2] = bounds[:-1], np.diff(bounds)
        entries = payload[8 * blocks : size].view(np.int32)
        np.bitwise_or((positions & (WORDS - 1)) << 16, values, out=entries)
    return size


def read_changes(payload: Bytes, blocks: int) -> Changes:
    if not len(payload):
        return np.empty(0, np.int32), np.empty(0, np.uint16)
    header = payload[: 8 * blocks].view(np.int32).astype(np.int64)  # a copy: the sender can still write the ring
    starts, counts = header[0::2], header[1::2]
    entries = payload[8 * blocks :].view(np.int32)
    total = int(counts.sum())
    if header.min() < 0 or total > len(entries) or np.any((starts + counts > len(entries)) & (counts > 0)):
        raise ProtocolError(f"A delta's blocks point outside its {len(entries)} changes. The frame is damaged.")
    shifts = starts - (np.cumsum(counts) - counts)
    # Kernels write blocks in the order they finish.
    entries = entries[np.repeat(shifts, counts) + np.arange(total)] if shifts.any() else entries[:total]
    positions = np.repeat(np.arange(blocks, dtype=np.int32) * WORDS, counts)
    positions |= (entries >> 16) & (WORDS - 1)
    if np.any(positions[1:] <= positions[:-1]):
        raise ProtocolError("A delta's changes are out of order. The frame is damaged.")
    return positions, entries.astype(np.uint16)
