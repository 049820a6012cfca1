"""Seeded random weights of any dtype, shape and layout, and changes to them."""

import torch

from crosscard.sync.codec.tensor_bytes import INTEGERS
from tests.sync.pairs import noise

# Every dtype but the quantised ones, which have no plain tensors.
DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype) and ".q" not in str(v)}, key=str)
COMMON = [torch.bfloat16, torch.bfloat16, torch.float32, torch.uint8, torch.complex128]


def random_shape(random):
    shape = [random.choice([1, 2, 3, 8, 17, 64, 130]) for _ in range(random.randint(0, 4))]
    while torch.Size(shape).numel() > 20_000:
        shape.pop()
    return (0, *shape) if random.random() < 0.1 else tuple(shape)


def random_layout(random, shape, dtype, device):
    """A tensor of noise that is contiguous, or else permuted, stepped and offset within a larger one."""
    seed = random.randrange(2**31)
    if random.random() < 0.4:
        return noise(shape, dtype, device, seed)
    order = random.sample(range(len(shape)), len(shape))
    cuts = [
        slice(start := random.choice([0, 0, 1]), start + shape[d] * (s := random.choice([1, 1, 2])), s) for d in order
    ]
    whole = noise([cut.stop for cut in cuts], dtype, device, seed)
    return whole[tuple(cuts)].permute([order.index(dim) for dim in range(len(shape))])


def random_weights(random, device, count=6):
    """The sender's tensors, and a receiver's of the same shapes in other layouts."""
    sent, held = {}, {}
    for number in range(count):
        shape, dtype = random_shape(random), random.choice(random.choice([DTYPES, COMMON]))
        for side in sent, held:
            side[f"t{number}"] = random_layout(random, shape, dtype, device)
    return sent, held


def change(random, tensors):
    for tensor in tensors.values():
        share = random.choice([0, 0.001, 0.01, 0.1, 0.6, 1])
        generator = torch.Generator().manual_seed(random.randrange(2**31))
        fresh = noise(tensor.shape, tensor.dtype, tensor.device, random.randrange(2**31))
        chosen = (torch.rand(tensor.shape, generator=generator) < share).to(tensor.device)
        bits = INTEGERS.get(tensor.element_size(), tensor.dtype)
        tensor.view(bits).copy_(torch.where(chosen, fresh.view(bits), tensor.view(bits)))
