import tempfile

import pytest
import torch

CARD = "xpu" if torch.xpu.is_available() else "cuda"


@pytest.fixture(params=["cpu", pytest.param(CARD, marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def card():
    return CARD


@pytest.fixture
def address():
    with tempfile.TemporaryDirectory(prefix="cc-") as folder:  # pytest's own folders are too long for a socket
        yield f"{folder}/sync"
