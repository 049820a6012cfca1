import pytest
import torch

from crosscard.model.holdings import fingerprint


@pytest.mark.parametrize(("start", "size"), [(0, 0), (0, 3), (0, 200), (1, 200), (3, 203)])
def test_it_follows_every_byte_and_not_the_address(start, size):
    data = torch.arange(start + size, dtype=torch.uint8)[start:]
    before = fingerprint(data)
    assert fingerprint(data.clone()) == before
    for index in range(size):
        data[index] ^= 1
        assert fingerprint(data) != before
        data[index] ^= 1


def test_it_notices_large_parts_that_change_places():
    data = torch.zeros(3, 1 << 24, dtype=torch.uint8)
    data[1, 100] = 1
    assert fingerprint(data) != fingerprint(data[[0, 2, 1]])
