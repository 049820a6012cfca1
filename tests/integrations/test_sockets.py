import socket
import threading

import pytest

from crosscard import PeerLostError
from crosscard.integrations.trl import sockets

requests = pytest.importorskip("requests")


def test_a_call_that_would_never_be_answered_ends_once_the_server_fails_a_look(monkeypatch):
    monkeypatch.setattr(sockets, "_LOOK_SECONDS", 0.01)
    looks = []

    def look():
        looks.append(threading.current_thread())
        if len(looks) >= 3:
            raise PeerLostError

    with socket.create_server(("127.0.0.1", 0)) as silent, requests.Session() as session:
        session.trust_env = False
        with pytest.raises(requests.ConnectionError), sockets.Sockets(session).while_alive(look):
            session.get(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=60)
    looks[0].join(10)
    assert len(looks) >= 3 and not looks[0].is_alive()
