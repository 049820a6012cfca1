"""Learning any reshape and permute from one load of random values."""

import math
import random

import torch

from crosscard.model.permutation import Permutation, guesses
from crosscard.model.trace import Copy, View
from crosscard.sync.format.region import Dim


def test_any_permutation_is_found_and_a_copy_followed_through_it_lands_right():
    choose, generator, followed = random.Random(0), torch.Generator().manual_seed(0), 0
    for _ in range(60):
        shape = [choose.choice([2, 3, 4, 5, 6, 8, 16]) for _ in range(choose.randint(2, 5))]
        order, total = choose.sample(range(len(shape)), len(shape)), math.prod(shape)
        created = torch.empty(total, dtype=torch.bfloat16).uniform_(-1, 1, generator=generator)
        held, origins = (each.view(shape).permute(order).flatten() for each in (created, torch.arange(total)))
        places = torch.arange(total)
        found = next(each for each in guesses(created, held) if torch.equal(origins[each.locate(places)], places))

        rows = places.view(-1, math.prod(shape[choose.randrange(1, len(shape)) :]))
        first = choose.randrange(len(rows))
        for part in (rows, rows[first], rows[first:], rows[:, : choose.randint(1, rows.shape[1])]):
            source = part.contiguous().clone()
            copy = found.follow(Copy("w", View.of(source), "weight", View.of(part)))
            assert copy or part is not rows
            if copy:
                followed += 1
                assert copy.destination.within(origins).numel() == part.numel()
                assert torch.equal(copy.destination.within(origins), copy.source.within(source))
    assert followed > 150


def test_a_copy_that_ends_within_a_tile_has_no_route():
    tiles = Permutation((Dim(4, 1, 2), Dim(2, 4, 1), Dim(3, 8, 8)))  # six rows of four, in tiles of two
    rows = View((3, 4), (4, 1), 0)
    assert tiles.follow(Copy("w", rows, "weight", rows)) is None
