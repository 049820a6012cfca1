"""`VLLMSync` against answers that a healthy vLLM does not give on demand. The agent behind them is real."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from crosscard import CrosscardError, PeerLostError, ProtocolError, UsageError, VLLMSync
from crosscard.link.address import default_address
from crosscard.trainer.addresses import server_urls
from tests.ports import free_port
from tests.serving import servers

WEIGHTS = servers.version(0)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = self.server.behind._request(call, 60)
        reply["status"] |= self.server.status
        self.send_response(self.server.code if self.path == "/v1/crosscard" else 404)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSCARD_ADDRESS", str(tmp_path / "sync"))
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.url, server.code, server.status = f"http://127.0.0.1:{server.server_port}", 200, {}
    server.behind = servers.Server("behind")
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()
    server.behind.kill()


def send(server, **options):
    with VLLMSync(server.url, **options) as sync:
        return sync.send(WEIGHTS)


def test_a_sync_goes_past_any_proxy(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)  # through which each path would arrive as a whole URL
    monkeypatch.setenv("no_proxy", "")
    report = send(server)
    assert server.behind.holds(0)
    assert 0 < report.stages["pause"] < report.pause_seconds < report.seconds


def test_the_caller_can_keep_the_pause_to_itself(server):
    assert send(server, pause=None).pause_seconds is None
    assert not {"pause", "resume"} & set(server.behind.calls)


@pytest.mark.parametrize("was_paused", [False, True])
def test_a_cache_that_cannot_be_cleared_leaves_the_server_as_it_was(server, was_paused):
    server.behind.engine.paused, server.behind.engine.clear_caches = was_paused, lambda mode: False
    with pytest.raises(CrosscardError, match="prefix cache"):
        send(server)
    assert (server.behind.holds(0), server.behind.paused) == (False, was_paused)


def test_a_failure_after_the_last_write_says_that_the_weights_changed(server):
    server.behind.before["resume"] = server.behind.refuse
    with pytest.raises(PeerLostError) as failure:
        send(server)
    assert failure.value.weights_touched
    assert server.behind.holds(0)


def test_a_server_without_the_route_is_refused(server):
    server.code = 404
    with pytest.raises(UsageError, match=r"does not use crosscard.*--weight-transfer-config.*VLLM_PLUGINS"):
        send(server)


def test_another_version_of_the_plugin_is_refused(server):
    server.status = {"protocol": 99}
    with pytest.raises(ProtocolError, match="version 99"):
        send(server)


def test_a_server_that_lacks_a_patch_is_refused_before_any_pause(server):
    server.status = {"refusal": "The patch 'drain' is missing."}
    with pytest.raises(UsageError, match="'drain' is missing"):
        send(server)
    assert "pause" not in server.behind.calls


def test_a_newer_server_may_add_to_its_status(server):
    server.status = {"later": 1}
    assert send(server).version == 1


def test_a_client_that_is_dropped_stalls_nothing_and_the_numbers_go_on(server):
    assert [VLLMSync(server.url, timeout=10).send(servers.version(step)).version for step in range(3)] == [1, 2, 3]
    kept = VLLMSync(server.url, timeout=10)  # as a notebook keeps one
    kept.send(WEIGHTS, version=52)
    assert send(server, timeout=10).version == 53
    assert kept.send(servers.version(1)).version == 54
    assert server.behind.holds(1)
    del kept
    assert not os.path.exists(os.environ["CROSSCARD_ADDRESS"])


def test_a_urls_password_is_in_no_error():
    with pytest.raises(PeerLostError) as failure:
        VLLMSync(f"http://me:opensesame@127.0.0.1:{free_port()}").wait_for_servers(0)
    assert "opensesame" not in str(failure.value)


def test_the_trainer_does_not_listen_where_a_server_says(server, monkeypatch):
    monkeypatch.delenv("CROSSCARD_ADDRESS")
    with pytest.raises(UsageError, match="Set CROSSCARD_ADDRESS"):
        send(server)
    assert default_address("../../x.sock") == f"/tmp/crosscard-{os.getuid()}/x.sock"


def test_a_stream_is_run_to_its_end_when_the_sync_cannot_start(server):
    server.code = 503
    for manifest, error in [(None, UsageError), ([("w", "float32", (6,))], PeerLostError)]:
        stream = iter([*WEIGHTS.items()] * 3)
        with VLLMSync(server.url, timeout=0.1) as sync, pytest.raises(error):
            sync.send(stream, manifest)
        assert not list(stream)


@pytest.mark.parametrize("typed", ["http://host:8000/", " host:8000", "http://host:8000/v1"])
def test_urls_as_people_type_them(typed):
    assert server_urls(typed) == ["http://host:8000"]


@pytest.mark.parametrize("url", ["", "http://host:port", "ftp://host", "http://[", "host:1, host:1/"])
def test_bad_urls_are_refused(url):
    with pytest.raises(UsageError):
        VLLMSync(url)
