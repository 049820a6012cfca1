"""Telling one checkpoint from another, through quantisation and casts."""

import pytest
import torch

from crosscard.policy.base import PATCH, patches_agree, rounding_explains, row_sums, width_of
from crosscard.policy.served import noise_of


def in_groups(bits, group):
    def quantise(weights):
        groups = weights.unflatten(1, (-1, group))
        scales = groups.abs().amax(2, keepdim=True) / (2 ** (bits - 1) - 1)
        return ((groups / scales).round() * scales).flatten(1).bfloat16()

    return quantise


def fp8(weights):
    scale = weights.abs().max() / 448
    return ((weights / scale).to(torch.float8_e4m3fn).float() * scale).half()


SCHEMES = {"int4": in_groups(4, 128), "int4/16": in_groups(4, 16), "int8": in_groups(8, 128), "fp8": fp8}


def checkpoint(seed, outlier=1):
    weights = 0.02 * torch.randn(PATCH, generator=torch.Generator().manual_seed(seed))
    weights[:, 40] *= outlier
    return weights.bfloat16().float()


@pytest.mark.parametrize("one", SCHEMES)
@pytest.mark.parametrize("other", [*SCHEMES, None])
def test_rounding_of_any_kind_agrees_and_a_small_change_does_not(one, other):
    own, theirs = SCHEMES[one], SCHEMES.get(other, torch.Tensor.half)
    for seed in range(5):
        for outlier in 1, 30:
            assert patches_agree(own(checkpoint(seed, outlier)), theirs(checkpoint(seed, outlier)), None)
        weights = checkpoint(seed)
        small = 0.03 if other is None else 0.3  # two coarse grids hide more
        for changed in weights + small * checkpoint(99), 1.2 * weights, checkpoint(99), 0 * weights:
            assert not patches_agree(own(weights), theirs(changed).nan_to_num(), None)


def test_a_calibrated_checkpoint_is_judged_by_its_schemes_error():
    weights = checkpoint(0)
    for bits in 4, 8:
        noise = noise_of(bits)
        assert patches_agree(weights, weights + noise * checkpoint(1), noise)
        assert not patches_agree(weights, weights + 4 * noise * checkpoint(1), noise)


@pytest.mark.parametrize("shape", [(5000, 64), (300, 4096), (512,)])
def test_two_casts_of_one_tensor_agree_unless_a_row_is_new(shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 0.02
    own = values.bfloat16()
    assert rounding_explains(own, row_sums(values.half()))
    values[7] = values[8]
    assert not rounding_explains(own, row_sums(values.half()))


@pytest.mark.parametrize(("dtype", "columns", "bits"), [(torch.uint8, 32, 4), (torch.int32, 6, 3), (torch.int8, 64, 8)])
def test_a_layers_width_is_that_of_what_it_holds(dtype, columns, bits):
    layer = torch.nn.Module()
    layer.register_buffer("codes", torch.zeros(16, columns, dtype=dtype))
    layer.register_buffer("scales", torch.zeros(16, 2))
    assert width_of(layer, 16 * 64) == bits
