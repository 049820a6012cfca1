import contextlib

import pytest
import torch

from tests.serving import toy


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Returns a function from a server's model and a client's options to that server and client."""
    monkeypatch.setenv("CROSSCARD_ADDRESS", str(tmp_path / "sync"))
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:

        def serve(model, **options):
            server = toy.Server(model)
            stack.callback(server.kill)
            return server, stack.enter_context(toy.Sync(server, **options))

        yield serve
