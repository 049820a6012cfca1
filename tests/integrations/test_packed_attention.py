"""The attention that TRL's asynchronous trainer gets where FlashAttention has no kernel."""

import itertools

import pytest
import torch

from crosscard.integrations.trl.asynchronous import packed_attention


@pytest.mark.parametrize(("window", "softcap"), list(itertools.product([-1, 2, 50], [0.0, 1.5])))
def test_each_query_sees_the_keys_up_to_its_own_place_from_the_end(window, softcap):
    torch.manual_seed(0)
    sizes = [(3, 3), (2, 7), (1, 1), (4, 5)]
    starts = torch.tensor([(0, 0), *sizes]).cumsum(0).T
    query, key, value = (torch.randn(*shape, 8, requires_grad=True) for shape in ((10, 4), (16, 2), (16, 2)))
    rows = []
    for (queries, keys), first, first_key in zip(sizes, *starts, strict=False):
        for place in range(queries):
            last = keys - queries + place
            seen = slice(first_key + (max(0, last - window) if window >= 0 else 0), first_key + last + 1)
            scores = 0.3 * torch.einsum("hd,khd->hk", query[first + place], key[seen].repeat_interleave(2, 1))
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            rows.append(torch.einsum("hk,khd->hd", scores.softmax(-1), value[seen].repeat_interleave(2, 1)))
    found, expected = packed_attention(query, key, value, *starts, 0.3, (window, 0), softcap), torch.stack(rows)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(each.square().sum(), (query, key, value)) for each in (found, expected))
    torch.testing.assert_close(*gradients)
