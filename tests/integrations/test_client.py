"""`VLLMSync` against answers that a healthy vLLM does not give on demand. The receiver behind them is real."""

import json
import logging
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from crosscard import CrosscardError, DeadlineError, PeerLostError, ProtocolError, UsageError, VLLMSync
from crosscard.integrations.vllm import control
from crosscard.link.address import default_address
from crosscard.server.worker import WorkerReceiver
from crosscard.sync.receiver.held import HeldTarget
from crosscard.trainer.addresses import server_urls

WEIGHTS = {"w": torch.arange(6.0)}
PAUSE = "/pause?mode=wait&clear_cache=true&wait_for_inflight_requests=true"


class Weights(HeldTarget):
    torn, logger = False, logging.getLogger("server")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self.path)
        reply = self.server.routes.get(self.path.partition("?")[0], 404)
        reply = reply(json.loads(body or "{}")) if callable(reply) else reply
        self.send_response(reply if isinstance(reply, int) else 200)
        self.end_headers()
        self.wfile.write(b"" if reply is None else json.dumps(reply).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Answers as vLLM 0.14 does with the worker extension."""
    monkeypatch.setenv("CROSSCARD_ADDRESS", str(tmp_path / "sync"))
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.url, server.seen, server.weights = f"http://127.0.0.1:{server.server_port}", [], {"w": torch.zeros(6)}
    server.status = {
        "control_version": control.CONTROL_VERSION,
        "vllm_version": "0.14.0",
        "address": str(tmp_path / "sync"),
        "address_is_default": False,
        "scheduler_sleeps": False,
        "asleep": [],
        "torn": False,
        "fallback": None,
    }
    receiver = WorkerReceiver(Weights(server.weights), "unused.sock")

    def call(body):
        if body["method"] == "crosscard_prepare":
            receiver.prepare(json.loads(*body["args"]))
        elif body["method"] == "crosscard_update":
            receiver.receive()
        return {"results": [server.status]}

    parallel = {"worker_extension_cls": "some.Extension", "data_parallel_size": 1}
    server.routes = dict.fromkeys(["/health", "/pause", "/resume", "/reset_prefix_cache"]) | {
        "/is_paused": {"is_paused": False},
        "/server_info": {"vllm_config": {"parallel_config": parallel, "model_config": {}}},
        "/collective_rpc": call,
    }
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()
    receiver.close()


def send(server, **options):
    with VLLMSync(server.url, **options) as sync:
        return sync.send(WEIGHTS)


def test_a_sync_pauses_clears_updates_and_resumes_past_any_proxy(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)  # through which each path would arrive as a whole URL
    monkeypatch.setenv("no_proxy", "")
    report = send(server)
    assert torch.equal(server.weights["w"], WEIGHTS["w"])
    cleared = "/reset_prefix_cache?reset_running_requests=true&reset_external=true"
    assert server.seen[-4:] == [PAUSE, cleared, "/collective_rpc", "/resume"]
    assert 0 < report.stages["pause"] < report.pause_seconds < report.seconds


def test_the_caller_can_keep_the_pause_to_itself(server):
    assert send(server, pause=None).pause_seconds is None
    assert not {PAUSE, "/resume"} & set(server.seen)


def test_a_failing_server_info_is_done_without(server):
    server.routes |= {"/server_info": 500, "/get_world_size": {"world_size": 1}}
    assert send(server).version == 1


@pytest.mark.parametrize("was_paused", [False, True])
def test_a_cache_that_cannot_be_cleared_leaves_the_server_as_it_was(server, was_paused):
    server.routes |= {"/reset_prefix_cache": {"success": False}, "/is_paused": {"is_paused": was_paused}}
    with pytest.raises(CrosscardError, match="prefix cache"):
        send(server)
    assert not server.weights["w"].any()
    assert ("/resume" in server.seen) != was_paused


def test_a_pause_that_takes_too_long_is_undone_and_not_retried(server):
    resumed = threading.Event()
    server.routes |= {"/pause": lambda _: resumed.wait(30) and None, "/resume": lambda _: resumed.set()}
    with pytest.raises(DeadlineError, match="did not pause"):
        send(server, timeout=1.5)
    assert resumed.is_set()
    assert server.seen.count(PAUSE) == 1


@pytest.mark.parametrize("route", ["/is_paused", "/pause", "/resume"])
def test_a_request_that_a_dead_engine_never_answers_is_given_up(server, route):
    ended = threading.Event()
    server.routes[route] = lambda _: server.routes.update({"/health": 503}) or ended.wait(60)
    try:
        with pytest.raises(PeerLostError, match=f"to {route}"):
            send(server, timeout=30)
    finally:
        ended.set()


def test_a_failure_after_the_last_write_says_that_the_weights_changed(server):
    server.routes["/resume"] = 500
    with pytest.raises(PeerLostError) as failure:
        send(server)
    assert failure.value.weights_touched
    assert torch.equal(server.weights["w"], WEIGHTS["w"])


def test_a_server_without_development_routes_is_refused(server):
    del server.routes["/is_paused"]
    with pytest.raises(UsageError, match="VLLM_SERVER_DEV_MODE=1"):
        send(server)


def test_a_server_with_another_extension_is_refused(server):
    server.routes["/collective_rpc"] = 500
    with pytest.raises(UsageError, match="does not use crosscard"):
        send(server)


def test_another_version_of_the_plugin_is_refused(server):
    server.status = {"control_version": 99}
    with pytest.raises(ProtocolError, match="version 99"):
        send(server)


def test_a_worker_that_lacks_a_patch_is_refused_before_any_pause(server):
    server.status |= {"patches": {"drain": "missing"}, "refusal": "The patch 'drain' is missing."}
    with pytest.raises(UsageError, match="'drain' is missing"):
        send(server)
    assert PAUSE not in server.seen


def test_a_newer_server_may_add_to_its_status(server):
    server.status["later"] = 1
    assert send(server).version == 1


def test_keep_is_refused_where_it_would_abort(server):
    with pytest.raises(UsageError, match="pause='keep'"):
        send(server, pause="keep")


def test_the_trainer_does_not_listen_where_a_server_says(server, monkeypatch):
    monkeypatch.delenv("CROSSCARD_ADDRESS")
    with pytest.raises(UsageError, match="Set CROSSCARD_ADDRESS"):
        send(server)
    assert default_address("../../x.sock") == f"/tmp/crosscard-{os.getuid()}/x.sock"


def test_a_stream_is_run_to_its_end_when_the_sync_cannot_start(server):
    server.routes["/health"] = 503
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
