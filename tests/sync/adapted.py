"""Derived weights with one tensor of each kind, and their values worked out apart from the recipes."""

import torch

from crosscard.sync.codec.recipe import Recipe, Term
from crosscard.sync.sender.derived import DerivedWeights, Recipes

SHAPES = {"embed": (9, 64), "q": (34, 136), "q_bias": (34,), "k": (32, 64), "trained": (50, 9), "down": (11, 401)}
RANKS = {"q": 4, "k": 20, "down": 3}


class Adapted(DerivedWeights):
    """The factors are multiples of 2^-8, so a product is the same in whatever order it is added up."""

    def __init__(self, device="cpu", shapes=SHAPES, ranks=RANKS, scale=1.7):
        self._random, self.scale = torch.Generator().manual_seed(0), scale
        self.base = {name: self._values(shape, 256).to(device, torch.bfloat16) for name, shape in shapes.items()}
        self.factors = {
            name: (self._values((shapes[name][0], rank)).to(device), self._values((rank, shapes[name][1])).to(device))
            for name, rank in ranks.items()
        }

    def recipes(self):
        terms = {name: (Term(*pair, self.scale),) for name, pair in self.factors.items()}
        recipes = {name: Recipe(base, terms.get(name, ()), name != "trained") for name, base in self.base.items()}
        return Recipes(recipes)

    def expected(self):
        merged = {name: base.clone() for name, base in self.base.items()}
        for name, (left, right) in self.factors.items():
            merged[name] += left @ right * self.scale
        return merged

    def step(self, every=16):
        """Changes about one column in `every` of each adapted tensor."""
        for _, right in self.factors.values():
            right[:, ::every] = self._values(right[:, ::every].shape).to(right.device)
        if "trained" in self.base:
            self.base["trained"].data[0, 0] += 1
        return self

    def zeros(self, dtype=torch.bfloat16):
        return {name: torch.zeros_like(base, dtype=dtype) for name, base in self.base.items()}

    def _values(self, shape, most=16):
        return torch.randint(-most, most, shape, generator=self._random) / 256


def words_that_differ(one, other):
    return sum(int((one[name].view(torch.int16) != other[name].view(torch.int16)).sum()) for name in one)
