# mypy: ignore-errors
# Triton compiles these signatures itself, and takes no annotation but `tl.constexpr`.
# ruff: noqa: SIM300
# In older Tritons, a dtype on the left of `==` never equals a constant.
"""Triton kernels for CUDA and XPU. Each program handles one block of the image; `frames` gives the formats."""

import triton
import triton.language as tl

from crosscard.sync.codec.triton.casts import narrowed
from crosscard.sync.format import checksum, image

BLOCK = tl.constexpr(image.BLOCK)
WORDS = tl.constexpr(image.WORDS)
LANES = tl.constexpr(image.LANES)
LANE_MIX = tl.constexpr(checksum.LANE_MIX)
LANE_REMIX = tl.constexpr(checksum.LANE_REMIX)
BLOCK_MIX = tl.constexpr(checksum.BLOCK_MIX)
BLOCK_REMIX = tl.constexpr(checksum.BLOCK_REMIX)
ROW = tl.constexpr(16)
"""Lanes whose changed words fit one 32-bit mask."""
MARK, RESEND = tl.constexpr(1), tl.constexpr(2)
"""The kinds of `marking`."""
AS_IS, FLOAT32, BFLOAT16 = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
"""The kinds of `source`: the image's own bytes, or values to cast. Kernels whose `TO` is uint16 know only the first."""
ENTRY_FIELDS = tl.constexpr(7)
"""An entry's row is its address, first block, size, exponent bits, source, table, and a flag for a value not finite.

With a table, which only `CODED` kernels know, each of its bytes is the code of one value.
"""
REGION_FIELDS = tl.constexpr(4)
"""A region's row is its address, image offset, run and sum index, then size and both strides for each dim."""


@triton.jit
def _lane_keys(lane):
    mixed = (lane * 2 + 1).to(tl.uint32) * tl.full([], LANE_MIX, tl.uint32)
    mixed = (mixed ^ (mixed >> 15)) * tl.full([], LANE_REMIX, tl.uint32)
    return ((mixed ^ (mixed >> 15)) | 1).to(tl.uint64)


@triton.jit
def _store_sum(sums, terms, block):
    mixed = (block * 2 + 1).to(tl.uint64) * tl.full([], BLOCK_MIX, tl.uint64)
    mixed = (mixed ^ (mixed >> 31)) * tl.full([], BLOCK_REMIX, tl.uint64)
    tl.store(sums, (tl.sum(terms) * ((mixed ^ (mixed >> 31)) | 1)).to(tl.int64, bitcast=True))


@triton.jit
def _lanes_at(address):
    return tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), 16)


@triton.jit
def _not_finite(lanes, exponents):
    """Nonzero for each lane with a float whose exponent is all ones: only from such does its lowest bit carry out."""
    lowest = exponents & (exponents ^ (exponents << 1))
    return ((lanes & exponents) + lowest) & (exponents + lowest)


@triton.jit
def _two_words(address, source, pair, live, TO: tl.constexpr):
    """These pairs of values, cast."""
    if source == FLOAT32:
        wide = tl.multiple_of(address.to(tl.pointer_type(tl.uint64)), 16)
        words = _narrow(tl.load(wide + pair, mask=live, other=0), TO)
    else:
        words = _cast(tl.load(_lanes_at(address) + pair, mask=live, other=0), source, TO)
    return words


@triton.jit
def _narrow(pairs, TO: tl.constexpr):
    return narrowed(pairs.to(tl.uint32), TO) | (narrowed((pairs >> 32).to(tl.uint32), TO) << 16)


@triton.jit
def _cast(words, source, TO: tl.constexpr):
    if source == BFLOAT16:
        words = narrowed(words << 16, TO) | (narrowed(words >> 16 << 16, TO) << 16)
    return words


@triton.jit
def _two_codes(table, words):
    codes = table.to(tl.pointer_type(tl.uint8))
    low, high = tl.load(codes + (words & 0xFFFF).to(tl.int32)), tl.load(codes + (words >> 16).to(tl.int32))
    return low.to(tl.uint32) | (high.to(tl.uint32) << 8)


@triton.jit
def _four_codes(address, source, table, lane, live, TO: tl.constexpr):
    longs = tl.multiple_of(address.to(tl.pointer_type(tl.uint64)), 16)
    if source == FLOAT32:
        both = tl.load(longs + tl.expand_dims(2 * lane, -1) + tl.arange(0, 2), mask=tl.expand_dims(live, -1), other=0)
        low, high = tl.split(_narrow(both, TO))
    else:
        four = tl.load(longs + lane, mask=live, other=0)
        low, high = _cast(four.to(tl.uint32), source, TO), _cast((four >> 32).to(tl.uint32), source, TO)
    return tl.where(live, _two_codes(table, low) | (_two_codes(table, high) << 16), 0)


@triton.jit
def _read_source(entry, stage, stage_first, source, block, lane, TO: tl.constexpr, CODED: tl.constexpr):
    """A block's address, source and lanes: in its tensor, or, unless `stage_first` is negative, in `stage`."""
    offset = (block - tl.load(entry + 1)) * BLOCK
    quads = (tl.minimum(tl.load(entry + 2) - offset, BLOCK).to(tl.int32) + 15) // 16
    staged = (block - stage_first).to(tl.int64) * BLOCK
    address = tl.where(stage_first < 0, tl.load(entry) + offset, stage.to(tl.int64) + staged)
    live = lane < quads * 4
    if TO == tl.uint16:
        new = tl.load(_lanes_at(address) + lane, mask=live, other=0)
    else:
        source = tl.where(stage_first < 0, tl.load(entry + 4).to(tl.int32), source)
        address += tl.where(source == FLOAT32, tl.where(stage_first < 0, offset, staged), 0)  # twice as far in
        if CODED:
            table = tl.load(entry + 5)
            address += tl.where(table != 0, address - tl.load(entry), 0)  # and twice again
            if table != 0:
                new = _four_codes(address, source, table, lane, live, TO)
            else:
                new = _two_words(address, source, lane, live, TO)
        else:
            new = _two_words(address, source, lane, live, TO)
    return address, source, new


@triton.jit
def _read_words(address, source, word, live, TO: tl.constexpr):
    """Some of the words of the block that `_read_source` found."""
    words = address.to(tl.pointer_type(tl.uint16))
    if TO == tl.uint16:
        return tl.load(words + word, mask=live, other=0)
    else:
        wide = (source == FLOAT32).to(tl.int32)
        high = tl.load(words + (word << wide) + wide, mask=live, other=0)
        low = tl.load(words + 2 * word, mask=tl.where(live, wide, 0) != 0, other=0)
        return tl.where(source == AS_IS, high, narrowed((high.to(tl.uint32) << 16) | low, TO).to(tl.uint16))


@triton.jit
def _read_codes(address, source, table, word, live, TO: tl.constexpr):
    if table != 0:
        words = _two_codes(table, _two_words(address, source, word, live, TO)).to(tl.uint16)
    else:
        words = _read_words(address, source, word, live, TO)
    return words


@triton.jit(do_not_specialize=["stage_first", "first", "keep", "source"])
def gather(
    entries, owners, stage, stage_first, snapshot, sums, out, first, keep, source, TO: tl.constexpr, CODED: tl.constexpr
):
    """Make a dense payload, sum it, and if `keep`, put it in `snapshot`, which like `out` starts at block `first`."""
    program = tl.program_id(0)
    block = first + program
    lane = tl.arange(0, LANES)
    entry = entries + ENTRY_FIELDS * tl.load(owners + block)
    _, _, new = _read_source(entry, stage, stage_first, source, block, lane, TO, CODED)
    tl.store(out.to(tl.pointer_type(tl.uint32)) + program * LANES + lane, new)
    if keep != 0:
        tl.store(snapshot.to(tl.pointer_type(tl.uint32)) + program * LANES + lane, new)
    tl.store(entry + 6, 1, mask=tl.max(_not_finite(new, tl.load(entry + 3).to(tl.uint32))) != 0)
    _store_sum(sums + block, new.to(tl.uint64) * _lane_keys(lane), block)


@triton.jit
def _count_bits(x):
    x = x - ((x >> 1) & 0x55555555)
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return ((((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit(
    do_not_specialize=["stage_first", "first", "capacity", "xor", "earlier", "later", "skipped", "marking", "source"]
)
def encode(
    entries,
    owners,
    stage,
    stage_first,
    snapshot,
    sums,
    out,
    first,
    counter,
    capacity,
    xor,
    earlier,
    later,
    skipped,
    marks,
    marking,
    source,
    TO: tl.constexpr,
    CODED: tl.constexpr,
):
    """Make a delta payload in one pass. A block that finds no room is counted, but neither sent nor kept.

    Several launches can make one frame: it has `earlier` blocks before those of this one, and `later` ones after.
    `snapshot` starts `skipped` blocks before `first`, and so does `marks`, which has a bit for each word.
    With any `marking` such a block is kept, and its changes alone are marked. With `RESEND`, marks count as changes.
    """
    program = tl.program_id(0)
    block = first + program
    row, column = tl.arange(0, LANES // ROW), tl.arange(0, ROW)
    lane = row[:, None] * ROW + column[None, :]
    kept = snapshot + (skipped + program).to(tl.int64) * BLOCK
    old = tl.load(kept.to(tl.pointer_type(tl.uint32)) + lane)
    entry = entries + ENTRY_FIELDS * tl.load(owners + block)
    address, source, new = _read_source(entry, stage, stage_first, source, block, lane, TO, CODED)
    _store_sum(sums + block, new.to(tl.uint64) * _lane_keys(lane), block)

    # From here on the work follows the changes, not the words: each row hands over one change a round.
    differs = new ^ old
    bits = tl.minimum(differs & 0xFFFF, 1) | (tl.minimum(differs >> 16, 1) << 1)
    masks = tl.sum(bits << (2 * column[None, :]).to(tl.uint32), 1)
    marked = marks.to(tl.pointer_type(tl.uint32)) + (skipped + program) * (LANES // ROW) + row
    masks |= tl.load(marked, mask=marking == RESEND, other=0)
    counts = _count_bits(masks)
    count = tl.sum(counts)
    start = tl.atomic_add(counter, count, sem="relaxed")
    fits = start + count <= capacity
    payload = out.to(tl.pointer_type(tl.int32))
    tl.store(payload + 2 * (earlier + program), start)
    tl.store(payload + 2 * (earlier + program) + 1, tl.where(fits, count, 0))
    tl.store(marked, tl.where(fits, 0, masks), mask=marking != 0)
    rounds = tl.where(fits | (marking != 0), tl.max(counts), 0)
    at = 2 * (earlier + tl.num_programs(0) + later) + start + tl.cumsum(counts, 0) - counts
    old_words = kept.to(tl.pointer_type(tl.uint16))
    exponents, faults = tl.load(entry + 3).to(tl.uint32), tl.zeros_like(masks)
    table = tl.load(entry + 5)
    while rounds > 0:
        live = masks != 0
        lowest = masks ^ (masks & (masks - 1))
        word = row * (2 * ROW) + (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
        if CODED:
            value = _read_codes(address, source, table, word, live, TO)
        else:
            value = _read_words(address, source, word, live, TO)
        before = tl.load(old_words + word, mask=tl.where(live, xor, 0) != 0, other=0)
        tl.store(payload + at, (word << 16) | (value ^ before).to(tl.int32), mask=live & fits)
        tl.store(old_words + word, value, mask=live)
        faults |= _not_finite(value.to(tl.uint32) << ((word & 1) * 16).to(tl.uint32), exponents)
        masks ^= lowest
        at += 1
        rounds -= 1
    tl.store(entry + 6 + tl.zeros_like(row), 1, mask=faults != 0)


@triton.jit
def _read_item(regions, items, first_item, DIMS: tl.constexpr):
    """An item is one block of one region: the region's row, the block, and the block's byte offset in the region."""
    item = items + 2 * (first_item + tl.program_id(0)).to(tl.int64)
    region, block = regions + (REGION_FIELDS + 3 * DIMS) * tl.load(item), tl.load(item + 1)
    return region, block, block.to(tl.int64) * BLOCK - tl.load(region + 1)


@triton.jit
def _linear(region, offset, lane):
    """Pointers to a block's lanes in a region that is one aligned run, and which of them it holds."""
    low = tl.maximum(-offset, 0).to(tl.int32) // 16
    high = tl.minimum(tl.load(region + 2) - offset, BLOCK).to(tl.int32) // 16
    return _lanes_at(tl.load(region) + offset) + lane, (lane >= low * 4) & (lane < high * 4)


@triton.jit
def _strided(region, offset, index, DIMS: tl.constexpr, UNIT: tl.constexpr, INDEX: tl.constexpr):
    """Pointers to the units at `index` of a block in any region, and which of them it holds."""
    rest = (offset // UNIT).to(INDEX) + index
    inside = rest >= 0
    rest = tl.maximum(rest, 0)
    place = tl.zeros_like(rest)
    for dim in tl.static_range(DIMS):
        fields = region + REGION_FIELDS + 3 * dim
        stride = tl.load(fields + 1).to(INDEX)
        step = rest // stride
        rest -= step * stride
        inside &= step < tl.load(fields).to(INDEX)
        place += step * tl.load(fields + 2).to(INDEX)
    inside &= rest < (tl.load(region + 2) // UNIT).to(INDEX)
    return tl.load(region).to(tl.pointer_type(tl.uint16 if UNIT == 2 else tl.uint8)) + (place + rest), inside


@triton.jit
def _whole_block(region, offset, DIMS: tl.constexpr, UNIT: tl.constexpr, INDEX: tl.constexpr):
    index = tl.arange(0, BLOCK // UNIT)
    if UNIT == 4:
        pointers, inside = _linear(region, offset, index)
    else:
        pointers, inside = _strided(region, offset, index, DIMS, UNIT, INDEX)
    return index, pointers, inside


@triton.jit(do_not_specialize=["first_item", "first"])
def write_dense(
    regions, items, first_item, payload, first, DIMS: tl.constexpr, UNIT: tl.constexpr, INDEX: tl.constexpr
):
    region, block, offset = _read_item(regions, items, first_item, DIMS)
    index, pointers, inside = _whole_block(region, offset, DIMS, UNIT, INDEX)
    tl.store(pointers, tl.load((payload + (block - first) * BLOCK).to(pointers.dtype) + index), mask=inside)


@triton.jit(do_not_specialize=["first_item"])
def measure(regions, items, first_item, sums, DIMS: tl.constexpr, UNIT: tl.constexpr, INDEX: tl.constexpr):
    region, block, offset = _read_item(regions, items, first_item, DIMS)
    index, pointers, inside = _whole_block(region, offset, DIMS, UNIT, INDEX)
    values = tl.load(pointers, mask=inside, other=0).to(tl.uint32) << (index * UNIT % 4 * 8).to(tl.uint32)
    _store_sum(sums + tl.load(region + 3) + block, values.to(tl.uint64) * _lane_keys(index * UNIT // 4), block)


@triton.jit
def _write_changes(
    region,
    offset,
    payload,
    number,
    blocks,
    changes,
    xor,
    DIMS: tl.constexpr,
    UNIT: tl.constexpr,
    INDEX: tl.constexpr,
    BATCH: tl.constexpr,
):
    """Those of the frame's block `number`."""
    header = payload.to(tl.pointer_type(tl.int32))
    # The header comes from a peer, so its range is clamped to the payload, and each place to the block.
    at = tl.minimum(tl.maximum(tl.load(header + 2 * number), 0), changes)
    end = at + tl.minimum(tl.load(header + 2 * number + 1), tl.minimum(changes - at, WORDS))
    while at < end:
        index = at + tl.arange(0, BATCH)
        change = tl.load(header + 2 * blocks + index, mask=index < end, other=0)
        word = (change >> 16) & (WORDS - 1)
        for half in tl.static_range(2 // UNIT):
            pointers, inside = _strided(region, offset, word * (2 // UNIT) + half, DIMS, UNIT, INDEX)
            inside &= index < end
            before = tl.load(pointers, mask=tl.where(inside, xor, 0) != 0, other=0)
            tl.store(pointers, (change >> (8 * half)).to(before.dtype) ^ before, mask=inside)
        at += BATCH


@triton.jit(do_not_specialize=["first_item", "first", "blocks", "changes", "xor"])
def write_delta(
    regions,
    items,
    first_item,
    payload,
    first,
    blocks,
    changes,
    xor,
    DIMS: tl.constexpr,
    UNIT: tl.constexpr,
    INDEX: tl.constexpr,
    BATCH: tl.constexpr,
):
    region, block, offset = _read_item(regions, items, first_item, DIMS)
    _write_changes(region, offset, payload, block - first, blocks, changes, xor, DIMS, UNIT, INDEX, BATCH)


@triton.jit(do_not_specialize=["first_item", "first", "blocks", "changes", "xor"])
def write_and_measure(regions, items, first_item, payload, first, blocks, changes, xor, sums, BATCH: tl.constexpr):
    """`write_delta` and `measure` for aligned runs, so that the lines with a change are fetched once and not twice."""
    region, block, offset = _read_item(regions, items, first_item, 0)
    pointers, inside = _linear(region, offset, tl.arange(0, LANES))
    _write_changes(region, offset, payload, block - first, blocks, changes, xor, 0, 2, tl.int64, BATCH)
    tl.debug_barrier()  # each thread reads words that others have written
    values = tl.load(pointers, mask=inside, other=0)
    _store_sum(sums + tl.load(region + 3) + block, values.to(tl.uint64) * _lane_keys(tl.arange(0, LANES)), block)
