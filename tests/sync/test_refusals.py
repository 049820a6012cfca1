"""Bad input is refused by name, on both sides, before any weight is touched."""

import itertools
import os
import resource
from pathlib import Path

import psutil
import pytest
import torch

from crosscard import MismatchError, ProtocolError, Receiver, ResourceError, Sender, UsageError
from crosscard.link.channel import MAX_MESSAGE
from crosscard.link.messages import PROTOCOL
from crosscard.sync import host_memory
from crosscard.sync.format.frames import SLOTS
from crosscard.sync.format.image import BLOCK
from crosscard.sync.format.manifest import MAX_TENSORS, parse_manifest
from crosscard.sync.messages import Accept, Begin, Entries, Frame, Offer, Ready, Welcome, rows_of
from crosscard.sync.transport.ring import create_ring, map_ring
from crosscard.sync.weights import manifest_of
from tests.ports import free_port
from tests.sync.pairs import Pair, assert_same, model, noise, nudge
from tests.sync.wire import HandSender, connect, header

MISFITS = {
    "extra name": (lambda w: {**w, "extra": w["q"].clone()}, "no place for 'extra'"),
    "missing name": (lambda w: {name: w[name] for name in w if name != "bias"}, "lack 'bias'"),
    "shape": (lambda w: {**w, "down": w["down"].T}, r"'down' .*\[1000, 128\].*\[128, 1000\]"),
    "dtype": (lambda w: {**w, "down": w["down"].view(torch.int16)}, "'down' is torch.int16 .* torch.bfloat16"),
    "peft": (lambda w: {f"base_model.model.{name}": w[name] for name in w}, "'base_model.model.embed'.* PEFT"),
    "ddp": (lambda w: {f"module.{name}": w[name] for name in w}, "'module.embed'.*model.module"),
}


def manifest(weights):
    return [(name, tensor.dtype, tensor.shape) for name, tensor in weights.items()]


def refuse(pair, kind, words, *arguments):
    with pytest.raises(kind, match=words) as caught:
        pair.sync(*arguments)
    assert not caught.value.weights_touched
    for outcome in pair.outcomes:
        with pytest.raises(kind, match=words):
            raise outcome
        assert not outcome.weights_touched


@pytest.mark.parametrize("misfit", MISFITS)
def test_weights_that_do_not_fit(address, misfit):
    spoil, words = MISFITS[misfit]
    held, wrong = model(seed=50), spoil(model())
    with Pair(address, held) as pair:
        refuse(pair, MismatchError, words, wrong)
        assert_same(model(seed=50), held)
        pair.sync(model(seed=9))
        stream = iter(wrong.items())
        refuse(pair, MismatchError, words, stream, manifest(wrong))
        assert next(stream, None) is None
        assert_same(model(seed=9), held)


def test_one_receiver_that_does_not_fit_protects_the_other(address):
    good, bad = model(seed=50), {**model(seed=50), "q": noise((3,))}
    with Pair(address, good, bad) as pair:
        refuse(pair, MismatchError, "'q'", model())
    assert_same(model(seed=50), good)


def test_a_name_twice(address, monkeypatch):
    monkeypatch.setattr("crosscard.sync.receiver.receiver.GRACE", 0.2)
    held, weights = model(seed=50), model()
    twice = [*weights.items(), ("q", weights["q"])]
    with Pair(address, held) as pair:
        pair.sync(held)
        refuse(pair, MismatchError, "'q' appears twice", twice, [*manifest(weights), ("q", "bfloat16", (64, 64))])
        assert_same(model(seed=50), held)
        with pytest.raises(MismatchError, match="'q' appears twice"):
            pair.sync(twice)


def test_a_stream_with_no_manifest_fails_as_a_crash_does(address):
    held, weights = model(seed=50), model()
    with Pair(address, held, delta=True) as pair:
        pair.sync(model(seed=9))  # or the last sync would be dense as the first
        with pytest.raises(MismatchError, match="'embed' was sent with shape"):
            pair.sync([*list(weights.items())[:0:-1], ("embed", weights["q"])])
        assert "'embed'" in str(pair.outcomes[0])
        assert pair.sync(weights).mode == "dense"
    assert_same(weights, held)


@pytest.mark.parametrize("change", [{"new": torch.ones(2)}, {"q": torch.ones(2)}])
def test_a_receiver_whose_model_has_changed_since_it_connected(address, change):
    held = model(seed=50)
    with Pair(address, held) as pair:
        pair.sync(model(seed=9))
        held.update(change)
        refuse(pair, MismatchError, repr(*change), model())
    assert_same(model(seed=9), {"embed": held["embed"]})


def test_a_new_manifest_for_the_same_image_is_no_error(address):
    weights, held = {"w": torch.ones(5000)}, {"w": torch.zeros(5000, dtype=torch.bfloat16)}
    with Pair(address, held, delta=True) as pair:
        pair.sync(weights)
        weights["w"] = weights["w"].bfloat16()
        assert pair.sync(weights).mode == "dense"
        nudge(weights, 0.01)
        assert pair.sync(weights).mode == "delta"
    assert_same(weights, held)


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ({}, "no tensors"),
        ([], "no tensors"),
        (torch.ones(2), "are a Tensor"),
        ([torch.ones(2)], "gave a Tensor"),
        ({"w": [1.0]}, "'w' is a list"),
        ({3: torch.ones(2)}, "not 3"),
        ({"w\ud800": torch.ones(2)}, "printable"),
        ({"w": torch.ones(2, device="meta")}, "'w' is .* meta"),
        ({"w": torch.ones(2).to_sparse()}, "'w' is a sparse"),
    ],
)
def test_weights_that_are_no_weights(address, weights, words):
    with Sender(address) as sender, pytest.raises(UsageError, match=words):
        sender.send(weights)


def test_a_receiver_refuses_tensors_that_it_cannot_write(address):
    with pytest.raises(UsageError, match="cannot write 'w'"):
        Receiver(address, {"w": torch.ones(1).expand(5)})


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (5, "manifest is 5"),
        ([("w", "bf16", (2,))], "no dtype 'bf16'"),
        ([("w", "float32")], r"not \('w', 'float32'\)"),
        ({"w": torch.tensor(1.0)}, "A manifest row is"),
        ([("w", "float32", (-1,))], r"'w' has the shape \[-1\]"),
        ([("w", "float32", (0, 2**40, 2**40))], "'w' has the shape"),
        ([("w", "float32", itertools.repeat(1))], "at most 64 dims"),
        ([("w", "float32", (2**41,))], "8,796,093,022,208 bytes"),
        ([("w" * 513, "float32", ())], "at most 512"),
        ([("w", "float32", (), ["v"])], r"not \['v'\]"),
        (itertools.repeat(("w", "float32", ())), "more than 250,000"),
    ],
)
def test_manifests_that_are_malformed_or_past_a_limit(rows, words):
    with pytest.raises(UsageError, match=words):
        parse_manifest(rows)


def test_too_many_tensors(address):
    with Sender(address) as sender, pytest.raises(UsageError, match="more than 250,000"):
        sender.send(dict.fromkeys(map(str, range(MAX_TENSORS + 1)), torch.ones(1)))


def test_an_endless_stream_is_refused(address):
    with Pair(address, model()) as pair, pytest.raises(MismatchError, match="appears twice"):
        pair.sync(itertools.cycle(model().items()))


@pytest.mark.parametrize(
    "options",
    [
        {"receivers": 0},
        {"transport": "mpi"},
        {"delta": "yes"},
        {"timeout": 0},
        {"timeout": None},
        {"timeout": float("nan")},
    ],
)
def test_bad_options(address, options):
    with pytest.raises(UsageError, match=f"{next(iter(options))} is {next(iter(options.values()))!r}"):
        Sender(address, **options)
    assert not os.path.exists(address)


@pytest.mark.parametrize("make", [Sender, lambda address: Receiver(address, model())], ids=["sender", "receiver"])
def test_bad_addresses(make):
    malformed = ["", "localhost:5000", "http://127.0.0.1:80", "tcp://127.0.0.1", "tcp://127.0.0.1:99999", None]
    for address in [*malformed, "tcp://127.0.0.1:5000/path", "tcp://me@127.0.0.1:5000"]:
        with pytest.raises(UsageError, match="tcp://host:port") as caught:
            make(address)
        assert repr(address) in str(caught.value)
    with pytest.raises(UsageError, match="too long: 108 bytes"):
        make("/" + "é" * 53 + "x")


def test_a_second_sender_leaves_the_first_alone(address):
    for where in address, f"tcp://127.0.0.1:{free_port()}":
        with Pair(where, model()) as pair:
            with pytest.raises(UsageError, match=f"{where}.*Another sender"):
                Sender(where)
            assert pair.sync(model()).version == 1


def test_a_file_at_the_address_is_kept(address):
    Path(address).write_text("notes")
    with pytest.raises(UsageError, match="Another sender, program or file"):
        Sender(address)
    assert Path(address).read_text() == "notes"
    with pytest.raises(UsageError, match="Create its folder"):
        Sender(f"{address}-folder/sync")


def test_a_receiver_of_another_protocol_version(address):
    with Sender(address) as sender:
        channel = connect(address)
        channel.socket.send(header(0, PROTOCOL + 1))
        with pytest.raises(ProtocolError, match=f"version {PROTOCOL + 1}, and this process version {PROTOCOL}"):
            sender.send(model())
        with pytest.raises(ProtocolError, match="Install the same crosscard"):
            channel.next("")
        channel.close()


def begin_with(hand, frame):
    hand.agree().send(Begin(True))
    hand.channel.expect(Ready, "")
    hand.channel.send(frame)


def lay_out(hand, entries):
    hand.link().send(Offer(rows_of(manifest_of(hand.held))))
    hand.channel.expect(Accept, "")
    hand.channel.send(Entries(entries))


def pass_a_plain_file(hand):
    with open(__file__) as file:
        hand.accept().send(Welcome("shm"), file.fileno())


def test_a_sender_that_breaks_the_protocol(address):
    row = ("w", "torch.bfloat16", (BLOCK,), None)
    moves = [
        (lambda hand: hand.accept().socket.send(header(0, PROTOCOL + 1)), f"protocol version {PROTOCOL + 1}"),
        (lambda hand: hand.accept().socket.send(b"HTTP/1.1 400 Bad"), "not crosscard.*HTTP"),
        (lambda hand: hand.accept().socket.send(header(MAX_MESSAGE + 1)), "67,108,865 bytes; the limit"),
        (lambda hand: hand.accept().send(Welcome("shm")), "no sealed ring"),
        (pass_a_plain_file, "no sealed ring"),
        (lambda hand: hand.link().send(Begin(True)), "before it offered a manifest"),
        (lambda hand: hand.link().send(Offer([("", "", (), None)] * (MAX_TENSORS + 1))), "length <= 250000"),
        (lambda hand: lay_out(hand, [("w", "torch.bfloat16", (2**30,), None)]), "does not match the manifest"),
        (lambda hand: lay_out(hand, [row, row]), "does not match the manifest"),
        (lambda hand: lay_out(hand, []), "lacks .*'w'"),
        (lambda hand: begin_with(hand, Frame(SLOTS, "dense", 0, 1, BLOCK)), f"slot={SLOTS}"),
        (lambda hand: begin_with(hand, Frame(0, "dense", 2, 1, BLOCK)), "first=2"),
        (lambda hand: begin_with(hand, Frame(0, "dense", 0, 2, BLOCK)), f"size={BLOCK}"),
        (lambda hand: begin_with(hand, Frame(0, "delta", 0, 1, 12)), "need a dense sync"),
    ]
    held = {"w": noise((BLOCK,))}
    with HandSender(address, held) as hand:
        for move, words in moves:
            move(hand)
            with pytest.raises(ProtocolError, match=words):
                raise hand.error()
            assert_same({"w": noise((BLOCK,))}, held)


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        host_memory._limits.cache_clear()

    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "own")
    yield write
    host_memory._limits.cache_clear()


LIMIT, USED = f"{210 << 20}\n", 100 << 20
LIMITED_HOSTS = {
    "container": {"own": "0::/\n", "memory.max": LIMIT, "memory.stat": f"anon {USED}\nfile 99999999\nshmem {USED}\n"},
    "batch job": {
        "own": "0::/job/step\n",
        "job/step/memory.max": "max\n",
        "job/memory.max": LIMIT,
        "job/memory.stat": f"anon {USED}\nshmem {USED}\n",
    },
    "cgroup v1": {
        "own": "5:cpu:/\n4:memory:/docker/abc\n0::/\n",
        "memory/memory.limit_in_bytes": LIMIT,
        "memory/memory.stat": f"total_rss {USED}\ntotal_shmem {USED}\n",
    },
}


@pytest.mark.parametrize("host", LIMITED_HOSTS)
def test_too_little_memory_for_the_ring(address, cgroups, host):
    cgroups(LIMITED_HOSTS[host])
    with Sender(address) as sender, pytest.raises(ResourceError, match=r"ring needs \d+ MiB .* 10 MiB are available"):
        sender.send(model())


def test_a_ring_that_the_kernel_refuses():
    def limited(kind, value, call, words):
        before = resource.getrlimit(kind)
        resource.setrlimit(kind, (value, before[1]))
        try:
            with pytest.raises(ResourceError, match=words):
                call()
        finally:
            resource.setrlimit(kind, before)

    limited(resource.RLIMIT_FSIZE, 64 << 20, create_ring, "kernel refused")
    with open(create_ring(), "rb") as ring:
        room = psutil.Process().memory_info().vms + (64 << 20)
        limited(resource.RLIMIT_AS, room, lambda: map_ring(ring.fileno()), "ulimit -v")
