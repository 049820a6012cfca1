from random import Random

import numpy as np
import pytest
import torch

from crosscard.sync.codec.cpu.finder import ChangeFinder
from crosscard.sync.format.checksum import WORD_KEYS, block_keys, block_sums
from crosscard.sync.format.image import WORDS
from crosscard.sync.format.region import Region
from tests.sync.cases import random_layout, random_shape


def total(words):
    return int(block_sums(words.view(np.uint8)) @ block_keys(len(words) // WORDS))


def test_word_keys_are_distinct_and_too_small_to_wrap():
    """So within a block, a changed word or a swap of two changes the sum by a product that is not zero."""
    assert len(set(WORD_KEYS.tolist())) == WORDS
    assert 0 < WORD_KEYS.min() < WORD_KEYS.max() < 2**48
    assert (block_keys(100_000) & np.uint64(1)).all()


@pytest.mark.parametrize("offset", [0, 2])
def test_a_blocks_sum_is_its_words_times_their_keys_at_any_alignment(offset):
    words = np.random.default_rng(0).integers(0, 2**16, 3 * WORDS + offset, dtype=np.uint16)[offset:]
    expected = [sum(map(int.__mul__, block, WORD_KEYS.tolist())) % 2**64 for block in words.reshape(3, -1).tolist()]
    assert block_sums(words.view(np.uint8)).tolist() == expected
    assert block_sums(torch.from_numpy(words.view(np.uint8))).tolist() == expected


def test_flips_and_swaps_change_the_sum_even_when_only_signs_differ():
    random = np.random.default_rng(0)
    words = random.integers(0, 2, 4 * WORDS, dtype=np.uint16) << 15
    before = total(words)
    for _ in range(1000):
        spoiled, place = words.copy(), random.integers(len(words))
        spoiled[place] ^= 1 << int(random.integers(16))
        assert total(spoiled) != before
        other = random.choice(np.flatnonzero(words != words[place]))
        spoiled = words.copy()
        spoiled[[place, other]] = words[[other, place]]
        assert total(spoiled) != before
    assert total(words.reshape(4, WORDS)[[1, 0, 2, 3]].ravel()) != before


def test_four_negated_weights_change_the_sum():
    weights = torch.zeros(WORDS, dtype=torch.bfloat16)
    weights[[413, 415, 421, 423]] = torch.tensor([0.5, -0.25, -0.125, 2], dtype=torch.bfloat16)
    negated = torch.where(weights == 0, weights, -weights)
    assert total(weights.view(torch.uint16).numpy()) != total(negated.view(torch.uint16).numpy())


@pytest.mark.parametrize("keys", [WORD_KEYS[::2], block_keys(WORDS // 2)], ids=["lanes", "blocks"])
def test_errors_at_evenly_spaced_places_do_not_cancel(keys):
    """Each difference doubles the errors, to 8. A flipped sign leaves only 33 bits of their keys in the sum."""
    steps = [*range(1, 17), 32, 64, 128, 256, 512]
    sums = [keys]
    for _ in range(3):
        sums = [each[step:] - each[:-step] for each in sums for step in steps]
        assert (np.concatenate(sums) << np.uint64(31)).all()


@pytest.mark.parametrize("share", [0, 0.001, 0.01, 0.09, 0.5, 1])
def test_the_finder_lists_every_difference(share):
    new = (np.random.default_rng(0).random(3 * WORDS) < share).astype(np.uint16)
    finder = ChangeFinder(4 * WORDS)
    assert finder.compare(new, np.zeros_like(new)) == new.sum()
    assert np.array_equal(finder.places(), np.flatnonzero(new))


def test_any_range_of_a_region_is_cut_and_located_exactly():
    for random in map(Random, range(200)):
        tensor = random_layout(random, random_shape(random), torch.int32, "cpu")
        if not tensor.numel():
            continue
        region = Region.of(0, tensor.contiguous().stride(), tensor, 1)
        low, high = sorted(random.randint(0, tensor.numel()) for _ in range(2))
        out = torch.zeros(high - low, dtype=torch.int32)
        parts = list(region.within(low, high))
        for part in parts:
            torch.Tensor.copy_(*part.views(out, low, tensor))
        assert sum(part.size for part in parts) == high - low
        assert torch.equal(out, tensor.flatten()[low:high])
        places, inside = region.locate(np.arange(low, high))
        assert inside.all()
        assert torch.equal(torch.empty(0, dtype=torch.int32).set_(tensor.untyped_storage())[places], out)
