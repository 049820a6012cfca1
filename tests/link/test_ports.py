import random
import socket

import pytest

from crosscard.errors import UsageError
from crosscard.link import address
from tests import ports


def test_a_port_for_later_is_none_that_linux_hands_out_nor_the_same_for_one_seed():
    chosen = set()
    for _ in range(20):
        random.seed(0)
        chosen.add(address.free_port("127.0.0.1"))
    assert len(chosen) > 10
    assert max(chosen) < min(ports.PORTS) < max(ports.PORTS) < 32768


def test_a_port_in_use_is_passed_over(monkeypatch):
    taken, free = ports.free_port(), ports.free_port()
    with socket.create_server(("127.0.0.1", taken)):
        monkeypatch.setattr(address, "_QUIET_PORTS", [taken] * 99 + [free])
        assert address.free_port("127.0.0.1") == free
        monkeypatch.setattr(address, "_QUIET_PORTS", [taken] * 100)
        with pytest.raises(UsageError, match=f"no free port from {taken}"):
            address.free_port("127.0.0.1")
