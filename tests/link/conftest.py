import pytest

from crosscard.link import dialer
from tests.sync.conftest import address  # noqa: F401


@pytest.fixture
def elsewhere(monkeypatch):
    """The receiver cannot reach the sender's local socket, as on another host."""
    monkeypatch.setattr(dialer, "_connect_locally", lambda _: None)
