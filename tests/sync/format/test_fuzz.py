"""Whatever a peer sends, each parser gives a checked value or a crosscard error."""

import contextlib
import socket

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from crosscard import CrosscardError, ProtocolError
from crosscard.link.channel import Channel
from crosscard.link.messages import Failure, Lane
from crosscard.link.waiting import Waiter
from crosscard.sync import messages
from crosscard.sync.codec import make_writer
from crosscard.sync.codec.placed import place
from crosscard.sync.device import Device
from crosscard.sync.format.frames import MAX_DELTA_BLOCKS, SLOT_BYTES, SLOTS, check_frame, read_changes, write_changes
from crosscard.sync.format.image import BLOCK, WORDS, Image
from crosscard.sync.format.manifest import TensorSpec, parse_manifest
from crosscard.sync.format.packing import pack, unpack
from crosscard.sync.format.route import Route
from crosscard.sync.messages import Frame
from crosscard.sync.report import Report
from crosscard.text import printable
from tests.sync.wire import header, hello

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

ROWS = [("w", "torch.bfloat16", (3, 4), None), ("v", "torch.bfloat16", (3, 4), "w")]
SAMPLES = [
    Lane(b"t" * 16),
    messages.Welcome("tls", lanes=((b"t" * 16, "identity"),)),
    hello(),
    messages.Welcome("gloo", "127.0.0.1", 5000, "prefix"),
    messages.Linked("pinned", 1e9),
    messages.Offer(ROWS),
    messages.Accept({"w": "torch.bfloat16"}),
    messages.Entries(ROWS),
    Frame(1, "delta", 2, 3, 40, 7),
    messages.Sums(bytes(8), {"apply": 0.1}, messages.Holding([(0, 24, (0, 24))], "weights", None, False)),
    messages.Commit(Report(1, "dense", 10, 0.1)),
    Failure("UsageError", "text"),
]
BLOCKS = 3

edges = st.sampled_from([0, 1, 2, 12, SLOTS, BLOCK, SLOT_BYTES, 2**16, 2**31, 2**32, 2**63 - 1])
numbers = st.builds(int.__add__, edges, st.sampled_from([0, 0, 0, -1, 1, 4]))
atoms = numbers | st.sampled_from([None, True, 0.5, float("nan"), "", "w", "dense", "\x1b[2J", b"", b"\xff", {}])
values = atoms | st.lists(atoms | st.lists(atoms, max_size=4), max_size=3)


def damage(random, data):
    data = bytearray(data)
    for _ in range(random.integers(1, 4)):
        at = random.integers(len(data))
        data[at] = random.choice([0, 0x7F, 0x80, 0xFF, random.integers(256), data[at] ^ 1 << random.integers(8)])
    return data


def parse(*pieces):
    """Every message in a stream, and the error that ends it."""
    ours, theirs = socket.socketpair()
    channel, found = Channel(ours, "the peer", Waiter(30)), []
    with ours, theirs, pytest.raises(CrosscardError) as caught:
        for piece in *pieces, None:
            theirs.shutdown(socket.SHUT_WR) if piece is None else theirs.sendall(piece)
            found.extend(iter(channel.poll, None))
    assert str(caught.value) == printable(str(caught.value))
    for message in found:
        if isinstance(message, messages.Offer):
            with contextlib.suppress(CrosscardError):
                parse_manifest(message.manifest)
    return found


def framed(value):
    body = msgspec.msgpack.encode(value)
    return header(len(body)) + body


def delta(random):
    positions = np.sort(random.choice(BLOCKS * WORDS, random.integers(1, 30), replace=False)).astype(np.int32)
    changes = positions, random.integers(1, 2**16, len(positions), dtype=np.uint16)
    payload = np.zeros(BLOCK, np.uint8)
    return payload[: write_changes(payload, BLOCKS, changes)], changes


def test_the_longest_delta_keeps_its_first_and_last_word_when_packed():
    changes = np.array([0, MAX_DELTA_BLOCKS * WORDS - 1], np.int32), np.array([1, 0xFFFF], np.uint16)
    slot = np.zeros(SLOT_BYTES, np.uint8)
    size = write_changes(slot, MAX_DELTA_BLOCKS, changes)
    packed = pack(slot[:size], MAX_DELTA_BLOCKS)
    slot[:] = 0
    slot[: len(packed)] = list(packed)
    unpack(slot, Frame(0, "delta", 0, MAX_DELTA_BLOCKS, size, len(packed)))
    assert np.array_equal(read_changes(slot[:size], MAX_DELTA_BLOCKS), changes)


def test_messages_survive_any_split():
    stream = b"".join(map(framed, SAMPLES[:-1]))
    for step in 1, 7, 9, 100:
        assert parse(*(stream[at : at + step] for at in range(0, len(stream), step))) == SAMPLES[:-1]


def test_damaged_messages():
    random = np.random.default_rng(0)
    survivors = [bool(parse(damage(random, framed(sample)))) for sample in SAMPLES for _ in range(150)]
    assert 0 < sum(survivors) < len(survivors)


@seeded
@given(st.sampled_from(SAMPLES), st.integers(0, 6), values)
def test_messages_with_any_value_in_a_field(sample, at, value):
    fields = msgspec.msgpack.decode(msgspec.msgpack.encode(sample))
    fields[at : at + 1] = [value]
    assert len(parse(framed(fields))) <= 1


def test_a_deeply_nested_message():
    body = b"\x92\xa5Ready" + b"\x91" * 50_000 + b"\xc0"
    assert parse(header(len(body)) + body) in ([], [messages.Ready()])  # newer Pythons have the stack to skip it


def test_manifests():
    likely = st.tuples(st.just("w"), st.just("float32"), st.lists(numbers, max_size=4))
    wild = st.tuples(st.just("w") | atoms, st.just("float32") | atoms, st.lists(numbers, max_size=4) | values)
    accepted = []

    @seeded
    @given(st.tuples(likely) | st.lists(wild, max_size=3))
    def check(rows):
        with contextlib.suppress(CrosscardError):
            for spec in parse_manifest(rows):
                assert torch.empty(spec.shape, dtype=spec.dtype, device="meta").nbytes == spec.nbytes
                accepted.append(spec)

    check()
    assert len(accepted) > 5


def test_a_frame_that_passes_lies_within_the_ring_and_the_image():
    random, passed = np.random.default_rng(0), 0
    counts = [0, 0, 1, 1, 2, 7, SLOTS, 99, 100, 101, MAX_DELTA_BLOCKS + 1, 2**31, 2**63]
    sizes = [0, 0, 8, 12, 13, 20, BLOCK, 2 * BLOCK, SLOT_BYTES, SLOT_BYTES + 4, 2**32 + 12]
    for picks in random.integers(0, 2**30, (20_000, 6)).tolist():
        slot, first, blocks = (counts[pick % len(counts)] for pick in picks[:3])
        size, packed = (sizes[pick % len(sizes)] for pick in picks[3:5])
        frame = Frame(slot, ["dense", "delta", "xor"][picks[5] % 3], first, blocks, size, packed)
        with contextlib.suppress(ProtocolError):
            check_frame(frame, 100)
            passed += 1
            assert slot < SLOTS and first + blocks <= 100 and max(size, packed) <= SLOT_BYTES
            assert size == blocks * BLOCK if frame.kind == "dense" else size == 0 or size >= 8 * blocks + 4
    assert passed > 100


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_a_damaged_delta_writes_nothing_outside_its_route(device, step):
    """The route starts and ends inside a block, and its parameter has neighbours on both sides."""
    random = np.random.default_rng(0)
    memory = torch.zeros(8 * WORDS, dtype=torch.int16, device=device)
    inside = slice(2 * WORDS, (2 + 2 * step) * WORDS, step)
    image = Image([TensorSpec("w", torch.int16, (BLOCKS * WORDS,))])
    regions = place([Route("w", WORDS // 2, (1,), memory[inside])], image, {"w": 0})
    writer, wrote = make_writer(image, regions, Device(memory.device)), 0
    for _ in range(500):
        payload = torch.frombuffer(damage(random, delta(random)[0].tobytes()), dtype=torch.uint8)
        with contextlib.suppress(ProtocolError):
            writer.write(Frame(0, "delta", 0, BLOCKS, len(payload)), payload.to(device), measure=False)
        wrote += bool(memory.any())
        memory[inside] = 0
        assert not memory.any()
    assert wrote > 100


def test_packed_payloads():
    random, refused = np.random.default_rng(0), 0
    for round_ in range(600):
        payload, changes = delta(random)
        packed = pack(payload, BLOCKS)
        packed = damage(random, packed) if round_ % 6 else packed
        buffer = np.full(BLOCK, 0xAA, np.uint8)
        buffer[: len(packed)] = np.frombuffer(packed, np.uint8)
        try:
            unpack(buffer, Frame(0, "xor", 0, BLOCKS, len(payload), len(packed)))
            found = read_changes(buffer[: len(payload)], BLOCKS)
        except ProtocolError:
            assert round_ % 6
            refused += 1
            continue
        assert np.all((found[0] >= 0) & (found[0] < BLOCKS * WORDS))
        assert np.all(buffer[max(len(packed), len(payload)) :] == 0xAA)
        assert round_ % 6 or np.array_equal(found, changes)
    assert refused > 100
