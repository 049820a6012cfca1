"""Whatever the tensors and however they change, the receiver ends with the same bits."""

from random import Random

import pytest
import torch

from crosscard import ChecksumError, MismatchError
from crosscard.sync.weights import manifest_of
from tests.sync.cases import DTYPES, change, random_weights
from tests.sync.pairs import Pair, assert_same, model, noise, nudge
from tests.sync.shards import SHAPES, Loader, Shard


@pytest.mark.parametrize("seed", range(12))
def test_random_weights_through_a_sequence_of_syncs(address, device, seed):
    random = Random(seed)
    sent, held = random_weights(random, device)
    with Pair(address, held, delta=True) as pair:
        for version in range(1, 7):
            shuffled = random.sample(list(sent.items()), len(sent))
            form = random.choice([(sent,), (iter(shuffled), manifest_of(sent)), (iter(shuffled),)])
            report = pair.sync(*form)
            assert_same(sent, held)
            assert (report.version, report.repaired) == (version, ())
            assert (report.changed is None) == (version == 1)  # every form is compared with the snapshot
            change(random, sent)


def test_every_dtype(address, device):
    sent = {str(dtype): noise((33, 71), dtype, device).T for dtype in DTYPES}
    held = {name: noise((71, 33), tensor.dtype, device, seed=1) for name, tensor in sent.items()}
    with Pair(address, held, delta=True) as pair:
        for _ in range(2):
            assert pair.sync(sent).repaired == ()
            assert_same(sent, held)
            change(Random(0), sent)


def test_changes_that_floats_would_not_show(address, device):
    bits = torch.zeros(5000, dtype=torch.int16, device=device)
    bits[1] = 0x7FC1
    sent, held = {"w": bits.view(torch.bfloat16)}, {"w": torch.ones(5000, dtype=torch.bfloat16, device=device)}
    with Pair(address, held, delta=True) as pair:
        pair.sync(sent)
        assert pair.sync(sent).changed == 0  # a NaN equals itself
        bits[0], bits[1] = -0x8000, 0x7FC2
        report = pair.sync(sent)
    assert (report.mode, report.changed, report.repaired) == ("delta", 2 / 5000, ())
    assert_same(sent, held)


def test_the_sender_casts_for_each_receiver_before_it_compares(address, device):
    sent = {
        "w": torch.randn(300, 300, device=device).bfloat16().float(),
        "conj": torch.randn(9, dtype=torch.cfloat).conj(),
    }
    helds = [
        {
            "w": torch.zeros(300, 300, dtype=dtype, device=device),
            "conj": torch.zeros(9, dtype=torch.cfloat, device=device),
        }
        for dtype in (torch.bfloat16, torch.float16)
    ]
    with Pair(address, *helds, delta=True) as pair:
        pair.sync(sent)
        sent["w"] *= 1 + 2**-20
        assert pair.sync(sent).changed < 0.001
    for held in helds:
        assert_same(sent, held)


def test_a_stream_may_reuse_one_buffer(address, device):
    sent, held = model(device), model(device, seed=50)
    scratch = torch.empty(200_000, dtype=torch.bfloat16, device=device)

    def stream():
        for name, tensor in sent.items():
            yield name, scratch[: tensor.numel()].view(tensor.shape).copy_(tensor)
            scratch.zero_()

    with Pair(address, held, delta=True) as pair:
        for step in range(3):
            nudge(sent, 0.02, seed=step)
            assert pair.sync(stream()).repaired == ()
            assert_same(sent, held)


def tied_module(device):
    module = torch.nn.Sequential(torch.nn.Embedding(500, 40), torch.nn.Linear(40, 500, bias=False)).to(device)
    module[1].weight = module[0].weight
    return module


def test_tied_weights_travel_once_under_either_name(address, device):
    trainer, server = tied_module(device), tied_module(device)
    forms = [
        lambda: trainer,
        trainer.named_parameters,
        lambda: iter(trainer.state_dict().items()),
        lambda: [("1.weight", trainer[1].weight)],
        trainer.named_parameters,
    ]
    with Pair(address, server, delta=True) as pair:
        assert pair.sync(trainer).dense_bytes == 500 * 40 * 4
        for step, form in enumerate(forms):
            nudge(dict(trainer.named_parameters()), 0.01, seed=step)
            assert pair.sync(form()).repaired == ()
            assert_same(trainer.state_dict(), server.state_dict())


def test_a_receiver_that_ties_different_tensors_is_an_error(address, device):
    sent = {name: torch.randn(500, 40, device=device) for name in ("0.weight", "1.weight")}
    with Pair(address, tied_module(device)) as pair, pytest.raises(ChecksumError, match=r"weight.*tie") as caught:
        pair.sync(sent)
    assert caught.value.weights_touched
    assert isinstance(pair.outcomes[0], ChecksumError)


def flip_a_bit(words):
    words[4097] ^= -0x8000


def swap_two(words):
    words[[1, 4097]] = words[[4097, 1]]


def clear(words):
    words.zero_()


@pytest.mark.parametrize("spoil", [flip_a_bit, swap_two, clear])
@pytest.mark.parametrize("stream", [False, True])
def test_a_change_to_the_live_weights_is_caught_and_repaired(address, device, spoil, stream):
    sent, held = model(device), model(device, seed=50)
    with Pair(address, held, delta=True) as pair:
        pair.sync(sent)
        spoil(held["embed"].view(-1).view(torch.int16))
        report = pair.sync(iter(sent.items()) if stream else sent)
        assert report.repaired == pair.outcomes[0].repaired == ("embed",)
        assert_same(sent, held)
        assert pair.sync(sent).repaired == ()


def test_without_the_checksum_the_report_says_so(address, device):
    sent, held = model(device), model(device, seed=50)
    with Pair(address, held, delta=True, checksum=False) as pair:
        pair.sync(sent)
        nudge(sent, 0.01)
        assert pair.sync(sent).verified == "nothing"
    assert_same(sent, held)


def test_tensors_replaced_on_either_side_are_followed(address, device):
    sent, held = model(device), model(device, seed=50)
    with Pair(address, held, delta=True) as pair:
        pair.sync(sent)
        sent["down"], held["q"] = noise((128, 1000), device=device, seed=7), torch.zeros_like(held["q"])
        pair.sync(sent)
    assert_same(sent, held)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8])
def test_routes_into_fused_sharded_and_transposed_parameters(address, device, dtype):
    sent = {name: noise(shape, dtype, device, seed) for seed, (name, shape) in enumerate(SHAPES.items())}
    shards = [Shard(rank, device, dtype) for rank in range(2)]
    with Pair(address, *shards, delta=True) as pair:
        for step, spoiled in enumerate([None, None, "norm", "conv"]):
            nudge(sent, 0.02, seed=step)
            if spoiled:
                shards[1].held[spoiled].zero_()
            assert pair.sync(sent).repaired == ((spoiled,) if spoiled else ())
            for shard in shards:
                assert_same(shard.expected(sent), shard.held)


def test_a_replica_with_a_worker_missing_is_an_error(address):
    sent = {name: noise(shape) for name, shape in SHAPES.items()}
    with Pair(address, Shard(0)) as pair, pytest.raises(MismatchError, match=r"19,200 of the 38,400 bytes of 'q'"):
        pair.sync(sent)


def test_a_loader_gets_whole_tensors_of_its_own(address, device):
    sent = {**model(device), "empty": torch.empty(0, 3, device=device), "wide": noise((9_000_000,), device=device)}
    loader = Loader(device)
    with Pair(address, loader, delta=True) as pair:
        pair.sync(sent)
        first, before = loader.held, {name: tensor.clone() for name, tensor in sent.items()}
        nudge(sent, 0.01)
        report = pair.sync(sent)
    assert (report.mode, report.verified) == ("dense", "transfer")
    assert "transforms" in report.dense_reason
    assert loader.held.keys() == sent.keys()
    assert_same(sent, loader.held)
    assert_same(before, first)


def test_inference_mode_may_come_and_go(address, device):
    with torch.inference_mode():
        sent, held = model(device), model(device, seed=50)
    with Pair(address, held, delta=True) as pair:
        for step, inference in enumerate([True, False, True]):
            with torch.inference_mode():
                nudge(sent, 0.01, seed=step)
            in_mode = torch.inference_mode(inference)  # which holds for one thread alone
            receiving = pair.threads.submit(in_mode(pair.receivers[0].receive))
            report = in_mode(pair.sender.send)(iter(sent.items()))
            assert (receiving.result(60).mode, report.repaired) == ("delta" if step else "dense", ())
            assert_same(sent, held)
