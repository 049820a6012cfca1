"""The card's codec on CPU tensors, each half against the reference. `test_kernels` runs this file."""

import weakref
from functools import partial
from random import Random

import numpy as np
import pytest
import torch

from crosscard.sync.codec import passes
from crosscard.sync.codec.baseline import Snapshot
from crosscard.sync.codec.cpu.encoder import TorchEncoder
from crosscard.sync.codec.cpu.writer import TorchWriter
from crosscard.sync.codec.interface import MAX_SHARE, Job
from crosscard.sync.codec.placed import place
from crosscard.sync.codec.recorder import Recorder
from crosscard.sync.codec.triton import encoder as fused_encoder
from crosscard.sync.codec.triton import pace, recomputer, stages, streamer, tables, trial
from crosscard.sync.codec.triton import writer as fused_writer
from crosscard.sync.codec.triton.encoder import FusedEncoder
from crosscard.sync.codec.triton.writer import FusedWriter
from crosscard.sync.codec.with_codes import LookUp
from crosscard.sync.device import Device
from crosscard.sync.format.image import Image
from crosscard.sync.format.route import Route
from crosscard.sync.messages import Frame
from crosscard.sync.sender import publisher
from crosscard.sync.sender.peer import Peer
from crosscard.sync.weights import manifest_of
from tests.serving import test_codes
from tests.sync.adapted import Adapted, words_that_differ
from tests.sync.cases import change, random_weights
from tests.sync.pairs import Pair, assert_same, noise, nudge
from tests.sync.sender import test_derived, test_snapshot
from tests.sync.shards import SHAPES, Shard

CPU = Device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore")


def fused_encoder_of(image, device):
    return FusedEncoder(image, device, partial(passes, "casts_agree", device.where))


class Codec:
    def __init__(self, sent, routes, fused, to=None):
        self.sent, self.image = sent, Image([spec._replace(dtype=to or spec.dtype) for spec in manifest_of(sent)])
        self.encoder = fused_encoder_of(self.image, CPU) if fused == "encoder" else TorchEncoder(self.image, CPU)
        regions = place(routes, self.image, {name: index for index, name in enumerate(sent)})
        self.entries = [placed.entry for placed in regions]
        self.writer = FusedWriter(regions, CPU) if fused == "writer" else TorchWriter(self.image, regions, CPU, None)
        self.sink, self.snapshot = Recorder(CPU), Snapshot(CPU.empty(self.image.padded))

    def sync(self, stream=False, **job):
        self.sink.clear()
        job = Job(self.snapshot, **job)
        if stream:
            tally = self.encoder.encode(enumerate(self.sent.values()), self.sink, job)
        else:
            tally = self.encoder.encode_resident(self.sent, self, self.sink, job)
        for frame, payload in self.sink.frames:
            self.writer.write(frame, payload, measure=True)
        return tally

    def assert_sums_agree(self):
        assert np.array_equal(self.writer.totals(self.sink.wait), self.encoder.totals(self.sink)[self.entries])


def whole(held):
    return [Route.whole(name, tensor) for name, tensor in held.items()]


def test_the_first_use_trial_passes():
    assert trial.encoder_agrees(CPU)
    assert trial.writer_agrees(CPU)


def test_the_first_use_trial_notices_a_wrong_kernel(monkeypatch):
    write = FusedWriter.write
    monkeypatch.setattr(FusedWriter, "write", lambda self, frame, payload, measure: write(self, frame, payload, False))
    assert not trial.writer_agrees(CPU)


@pytest.mark.parametrize("to", [torch.bfloat16, torch.float16])
def test_every_value_and_every_tie_is_cast_as_torch_does_where_it_lies(to, monkeypatch):
    monkeypatch.setattr(stages.Stages, "copy", None)
    values = trial.awkward_values(to, step=1)
    sent = {"wide": values, "same": values[:4112].to(to), "narrow": values[::4].bfloat16()[:24000].clone()}
    held = {name: torch.zeros_like(tensor, dtype=to) for name, tensor in sent.items()}
    codec = Codec(sent, whole(held), "encoder", to)
    for step in range(3):
        tally = codec.sync(stream=step == 2, compare=step > 0, finite=True)
        assert codec.encoder._parked == [] and tally.deltas >= min(step, 1)
        assert_same(sent, held)
        codec.assert_sums_agree()
        for tensor in sent.values():
            tensor[step::23] *= -1


@pytest.mark.parametrize("stream", [False, True])
def test_a_value_that_overflows_in_the_cast_is_named(stream):
    sent = {"small": torch.ones(64), "large": torch.ones(5008)}
    codec = Codec(sent, whole({name: each.half() for name, each in sent.items()}), "encoder", torch.float16)
    codec.sync()
    sent["small"][1], sent["large"][4097] = 65519.9, 65520
    assert codec.sync(stream, compare=True, finite=True).not_finite == ("large",)


def test_the_trial_notices_a_wrong_cast_and_the_stage_takes_over(monkeypatch):
    monkeypatch.setitem(tables._CASTS, (torch.bfloat16, torch.float16), tables.AS_IS)
    assert not trial.casts_agree(CPU, torch.float16)
    sent, held = {"w": torch.randn(64).bfloat16()}, {"w": torch.zeros(64).half()}
    codec = Codec(sent, whole(held), "encoder", torch.float16)
    codec.encoder = FusedEncoder(codec.image, CPU, partial(trial.casts_agree, CPU))
    codec.sync()
    assert_same(sent, held)


@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("to", [torch.bfloat16, torch.float16])
def test_codes_are_looked_up_as_torch_does(source, to):
    assert trial.look_up_agrees(CPU, to, source)


@pytest.mark.parametrize("to", [torch.bfloat16, torch.float16])
def test_the_trial_notices_codes_from_a_wrong_table(to, monkeypatch):
    assert trial.casts_agree(CPU, to, coded=True)
    other, place = torch.zeros(1 << 16, dtype=torch.uint8), tables.Place
    monkeypatch.setattr(tables, "Place", lambda *row: place(*row[:2], other.data_ptr() if row[2:] else 0))
    assert not trial.casts_agree(CPU, to, coded=True)


@pytest.mark.parametrize("fused", ["encoder", "writer"])
@pytest.mark.parametrize("seed", range(3))
def test_random_weights(fused, seed, monkeypatch):
    monkeypatch.setattr(fused_encoder, "STAGE_BLOCKS", 3)
    monkeypatch.setattr(fused_writer, "_NARROW", 2**31 - 2**14 if seed else 0)
    random = Random(seed)
    sent, held = random_weights(random, "cpu", count=5)
    codec = Codec(sent, whole(held), fused)
    for step in range(4):
        codec.sync(stream=random.random() < 0.5, compare=step > 0, xor=step == 2)
        assert_same(sent, held)
        codec.assert_sums_agree()
        change(random, sent)


def test_sharded_routes_get_the_same_bits_and_sums_as_the_reference():
    sent = {name: noise(shape, seed=seed) for seed, (name, shape) in enumerate(SHAPES.items())}
    shard = Shard(1)
    fused, reference = Codec(sent, shard.routes, "writer"), Codec(sent, Shard(1).routes, None)
    for step in range(2):
        nudge(sent, 0.05, seed=step)
        for codec in fused, reference:
            codec.sync(compare=step > 0)
        assert_same(shard.expected(sent), shard.held)
        assert np.array_equal(fused.writer.totals(fused.sink.wait), reference.writer.totals(fused.sink.wait))


@pytest.mark.parametrize("stream", [False, True])
def test_changes_that_overflow_a_frame_follow_in_the_next(monkeypatch, stream):
    for module in fused_encoder, streamer:
        monkeypatch.setattr(module, "delta_capacity", lambda blocks: 1000)
    sent, held = {"w": noise((6, 4096))}, {"w": noise((6, 4096), seed=1)}
    codec = Codec(sent, whole(held), "encoder")
    codec.sync(stream)
    for share, kinds in (0.1, ["delta"] * 3), (1.0, ["dense"]), (0.001, ["delta"]):
        changed = nudge(sent, share)
        assert codec.sync(stream, compare=True).changes == changed
        assert [frame.kind for frame, _ in codec.sink.frames] == kinds
        assert_same(sent, held)
        codec.assert_sums_agree()


@pytest.mark.parametrize("stream", [False, True])
def test_the_encoder_does_not_keep_a_snapshot_that_is_dropped(stream):
    codec = Codec({"w": noise((2, 4096))}, whole({"w": noise((2, 4096), seed=1)}), "encoder")
    for compare in False, True:
        codec.sync(stream, compare=compare)
    snapshot = weakref.ref(codec.snapshot)
    del codec.snapshot
    assert snapshot() is None


def overwritten_as_it_goes(sent, order):
    """A stream whose every tensor is spoiled once the next is asked for."""
    for index in order:
        tensor = list(sent.values())[index].clone()
        yield index, tensor
        tensor.view(torch.uint8).fill_(0x55)


@pytest.mark.parametrize("order", [range(5), [3, 4, 0, 2, 1]])
@pytest.mark.parametrize("xor", [False, True])
def test_a_stream_is_never_read_twice_whatever_its_changes_overflow(monkeypatch, order, xor):
    monkeypatch.setattr(streamer, "delta_capacity", lambda blocks: 2000)
    monkeypatch.setattr(pace, "SLOT_BLOCKS", 1)
    monkeypatch.setattr(pace, "MAX_DELTA_BLOCKS", 3)
    monkeypatch.setattr(pace, "_CHANGES_A_FRAME", 3500)
    monkeypatch.setattr(fused_encoder, "STAGE_BLOCKS", 4)
    shapes = [(5, 4096), (8,), (3, 1001), (0,), (2, 4096)]
    sent, held = ({str(n): noise(shape, seed=seed + n) for n, shape in enumerate(shapes)} for seed in (0, 9))
    codec = Codec(sent, whole(held), "encoder")
    codec.sync()
    for share, dense in (0.1, False), (0.001, False), (0.37, False), (1.0, True), (0, False), (0, False):
        changed = nudge(sent, share)
        codec.sink.clear()
        job = Job(codec.snapshot, compare=True, xor=xor)
        assert codec.encoder.encode(overwritten_as_it_goes(sent, order), codec.sink, job).changes == changed
        for frame, payload in codec.sink.frames:
            codec.writer.write(frame, payload, measure=True)
        if xor:  # what overflowed goes as new values
            assert any(frame.kind == "delta" for frame, _ in codec.sink.frames) == (share == 0.37)
        assert any(frame.kind == "dense" for frame, _ in codec.sink.frames) == dense
        assert_same(sent, held)
        codec.assert_sums_agree()


@pytest.mark.parametrize("measure", [False, True])
def test_a_damaged_delta_writes_nothing_outside_its_routes(measure):
    guarded = torch.zeros(3, 5000, dtype=torch.int16)
    codec = Codec({"w": guarded[1].clone()}, whole({"w": guarded[1]}), "writer")
    payload = noise((200,), torch.int32)
    for header in [0, 2**31 - 1, -5, 50], [2**31 - 1, 2**31 - 1, 190, 100], [3, -(2**31), 0, 196]:
        payload[:4] = torch.tensor(header)
        codec.writer.write(Frame(0, "delta", 0, 2, 800), payload.view(torch.uint8), measure)
    assert guarded[1].any()
    assert not guarded[::2].any()


@pytest.mark.parametrize("fused", ["encoder", "writer"])
@pytest.mark.parametrize("stream", [False, True])
def test_values_that_are_not_finite_are_named_in_dense_frames_and_in_deltas(fused, stream):
    floats = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2, torch.float8_e4m3fn]
    sent = {str(dtype): torch.full((300,), torch.finfo(dtype).min).to(dtype) for dtype in floats}
    sent["integers"] = torch.full((300,), -1)
    codec = Codec(sent, whole({name: torch.empty_like(tensor) for name, tensor in sent.items()}), fused)
    assert codec.sync(stream, finite=True).not_finite == ()
    sent["torch.float32"].view(torch.int32)[:2] = 0x3F80FFFF  # a low word that would be a bfloat16 NaN
    for at, (dtype, bad) in enumerate(zip(floats, ["nan", "-inf", "inf", "inf", "nan"], strict=True), 6):
        tensor = sent[str(dtype)]
        tensor[at] = float(bad)
        assert codec.sync(stream, finite=True, compare=True, xor=at % 2 == 0).not_finite == (str(dtype),)
        assert codec.sync(stream, finite=True).not_finite == (str(dtype),)
        assert codec.sync(stream).not_finite == ()
        tensor[at] = 1
    assert codec.sync(stream, finite=True, compare=True).not_finite == ()


@pytest.fixture
def fused_sender(monkeypatch):
    """A `Sender` that uses the kernels. The interpreter's products round as NumPy's do, so `Adapted` has exact ones."""
    monkeypatch.setattr(publisher, "make_encoder", fused_encoder_of)
    monkeypatch.setattr(FusedEncoder, "break_even", lambda *_: MAX_SHARE)
    monkeypatch.setattr(recomputer, "kernel_agrees", lambda kind: kind.rank != 3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_recomputed_deltas(fused_sender, address, dtype):
    test_derived.test_deltas_are_exact_and_only_the_trained_tensor_has_a_snapshot(address, "cpu", dtype)


@pytest.mark.parametrize(("own", "served"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_codes_of_tensors_that_stay_put_are_never_stored(fused_sender, address, own, served, monkeypatch):
    made, codes = [], LookUp.codes
    monkeypatch.setattr(LookUp, "codes", lambda self, tensor: made.append(id(tensor)) or codes(self, tensor))
    model, weights = test_codes.Model(dtype=served), test_codes.weights_of(own)
    with Pair(address, test_codes.target_of(model), delta=True) as pair:
        pair.sync(weights), pair.sync(weights)
        made.clear()
        for peak in 0.0, -11.3, -11.3:
            weights["q"] = weights["q"].clone() if peak else weights["q"]
            weights["k"][31, 0] = peak
            report = pair.sync(test_codes.step(weights))
            model.assert_holds(weights)
            assert (report.mode, report.repaired, made) == ("delta", (), [])
        weights["k"] = test_codes.step(weights)["k"].T.contiguous().T
        assert pair.sync(weights).repaired == () and made == [id(weights["k"])]
    model.assert_holds(weights)


def test_shards_of_codes(fused_sender, address):
    test_codes.test_tensor_parallel_workers_learn_how_they_scale(address, by_shard=True)


def test_the_choice_of_kernel_lasts_only_while_its_tensors_stay_put(fused_sender, address):
    test_derived.test_recipes_that_stay_the_same_follow_a_factor_that_is_laid_out_anew_and_a_base_that_is_written(
        address, "cpu"
    )


def test_a_wrong_recomputation_is_caught(fused_sender, address, monkeypatch):
    test_derived.test_the_checksum_catches_a_recomputation_that_is_not_what_was_sent(address, "cpu", monkeypatch)


@pytest.mark.parametrize("stream", [False, True])
def test_a_snapshot_in_parts(fused_sender, address, stream, monkeypatch):
    monkeypatch.setattr(fused_encoder, "STAGE_BLOCKS", 4)
    test_snapshot.test_a_snapshot_in_parts_with_a_gap(address, "cpu", stream, monkeypatch)


def test_recomputed_frames_that_overflow_or_go_dense(fused_sender, address, monkeypatch):
    monkeypatch.setattr(fused_encoder, "delta_capacity", lambda blocks: 300)
    monkeypatch.setattr(Peer, "slow", True)  # deltas are then XORs, which must each arrive once
    weights = Adapted()
    held = weights.zeros()
    with Pair(address, held, delta=True, transport="gloo") as pair:
        pair.sync(weights)
        for every in 16, 6, 1, 32:
            before = {name: tensor.clone() for name, tensor in held.items()}
            report = test_derived.sync(pair, weights.step(every), held)
            assert report.repaired == ()
            assert round(report.changed * report.dense_bytes / 2) == words_that_differ(before, held)


def test_the_product_kernel_is_used_only_where_it_gives_torchs_bits(monkeypatch):
    kind = recomputer._Kind(CPU.where, torch.Size((40, 130)), 1, torch.bfloat16, torch.bfloat16, ("", ""))
    agrees, launch = recomputer.kernel_agrees.__wrapped__, recomputer._launch
    assert agrees(kind)  # a product of rank 1 has no order of addition

    def one_place_off(options, base, old, new, *results):
        launch(options, base, old, new._replace(scale=new.scale + 2**-23), *results)

    for wrong in one_place_off, None:
        monkeypatch.setattr(recomputer, "_launch", wrong)
        assert not agrees(kind)


@pytest.mark.parametrize("wrong", [None, 0, 2])
def test_the_product_kernel_is_tried_on_every_row_a_band_at_a_time(monkeypatch, wrong):
    kind = recomputer._Kind(CPU.where, torch.Size((70, 130)), 1, torch.bfloat16, torch.float16, ("", ""))
    launch, bands = recomputer._launch, []

    def noted(options, base, old, new, *results):
        launch(options, base, old, new, *results)
        results[1].view(torch.int16)[-1, -1] ^= len(bands) == wrong
        bands.append(len(base))

    monkeypatch.setattr(recomputer, "_TRIAL_VALUES", 5000)
    monkeypatch.setattr(recomputer, "_launch", noted)
    assert recomputer.kernel_agrees.__wrapped__(kind) == (wrong is None)
    assert bands == ([32] if wrong == 0 else [32, 32, 6])
