"""Packs delta frames for slow links: gaps between changes and their values, each byte plane compressed by zstd."""

import msgspec
import numpy as np
import zstandard

from crosscard.errors import ProtocolError
from crosscard.sync.format.frames import Bytes, delta_size, read_changes, write_changes
from crosscard.sync.format.image import WORDS
from crosscard.sync.messages import Frame

SLOW_LINK = 300e6
"""Bytes a second. On a faster link, packing takes longer than sending the bytes it saves."""

_Planes = tuple[bytes, bytes, bytes, bytes, bytes, bytes]


def pack(payload: Bytes, blocks: int) -> bytes:
    positions, values = read_changes(payload, blocks)
    gaps = np.diff(positions, prepend=np.int32(0))
    planes = [*gaps.view(np.uint8).reshape(-1, 4).T, *values.view(np.uint8).reshape(-1, 2).T]
    compressor = zstandard.ZstdCompressor(level=1)
    return msgspec.msgpack.encode([compressor.compress(np.ascontiguousarray(plane).data) for plane in planes])


def unpack(buffer: Bytes, frame: Frame) -> None:
    """Replace the packed payload at the head of `buffer` with the delta payload it stands for."""
    count = (frame.size - delta_size(frame.blocks, 1)) // 4 + 1
    gaps, values = np.empty(count, np.uint32), np.empty(count, np.uint16)
    planes = [*gaps.view(np.uint8).reshape(-1, 4).T, *values.view(np.uint8).reshape(-1, 2).T]
    decompressor = zstandard.ZstdDecompressor()
    try:
        for plane, data in zip(planes, msgspec.msgpack.decode(buffer[: frame.packed].data, type=_Planes), strict=True):
            if zstandard.frame_content_size(data) != count:
                raise ValueError(f"a plane does not hold {count} changes")
            plane[:] = np.frombuffer(decompressor.decompress(data), np.uint8)
        if gaps.sum(dtype=np.uint64) >= frame.blocks * WORDS:
            raise ValueError(f"its changes run past {frame.blocks} blocks")
    except (ValueError, msgspec.DecodeError, zstandard.ZstdError) as error:
        raise ProtocolError(f"A packed frame is damaged: {error}.") from None
    write_changes(buffer, frame.blocks, (np.cumsum(gaps.view(np.int32), dtype=np.int32), values))
