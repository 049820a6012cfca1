"""A server that lacks its trainer's version holds its requests, and is caught up with no call from the user."""

import asyncio
import json

import pytest

from crosscard import Sender
from crosscard.link.waiting import in_background
from crosscard.server import asgi, gate, stamps
from tests.serving.servers import Server, Sync, version
from tests.serving.test_client import connect, traced_once  # noqa: F401
from tests.waiting import wait_until


def request(server, path="/v1/completions", body=b"{}", app=None, method="POST", **headers):
    """The status and the body that come back through the gate. By default the route answers with the label."""
    sent = []

    async def receive():
        return {"type": "http.request", "body": body}

    async def send(event):
        sent.append(event)

    async def answer(scope, receive, send):
        await asgi.Request(scope, receive, send).reply(200, server.label)

    pairs = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": method, "path": path, "headers": pairs}
    asyncio.run(gate.Gate(server.front_end).serve(asgi.Request(scope, receive, send), app or answer))
    return sent[0]["status"], b"".join(event["body"] for event in sent[1:]).decode()


def test_a_restarted_server_answers_from_the_last_version_while_the_trainer_is_idle(connect, caplog):  # noqa: F811
    sync, (one, two) = connect()
    sync.send(version(0))
    sync.send(version(1))
    two.restart()
    assert request(two) == (200, '"2"') and two.holds(1)
    report = sync.send(version(2))
    assert (report.mode, report.caught_up) == ("delta", ("http://two",))
    assert sum("caught up" in message for message in caplog.messages) == 1
    assert one.calls.count("pause") == 3


def test_an_engine_that_outlives_its_front_end_is_not_taken_for_the_restarted_server(connect):  # noqa: F811
    sync, (server,) = connect("one")
    sync.send(version(0))
    orphan = server.engine
    orphan.is_orphaned = lambda: True
    wait_until(lambda: not orphan.agent.status.trainer)
    server._start()
    assert request(server) == (200, '"1"') and server.holds(0)
    sync.send(version(1))
    assert server.holds(1) and orphan.label == "1"
    orphan.worker.close()


def test_a_server_that_is_added_is_caught_up_at_once(connect):  # noqa: F811
    sync, _ = connect("one")
    sync.send(version(0))
    sync.add_server("two")
    assert request(sync.servers[1]) == (200, '"1"')


def test_a_trainer_that_keeps_no_copy_is_not_waited_for(connect):  # noqa: F811
    sync, (server,) = connect("one")
    sync._options["delta"] = False
    sync.send(version(0))
    server.restart()
    status, body = request(server)
    assert status == 503 and "holds no version" in body
    assert request(server, "/tokenize")[0] == 200
    sync.send(version(1))
    assert request(server) == (200, '"2"')


def test_a_hold_has_a_deadline(connect, monkeypatch):  # noqa: F811
    monkeypatch.setattr(gate, "HOLD_SECONDS", 0.2)
    sync, (server,) = connect("one")
    sync.send(version(0))
    with sync._turn:  # as when the trainer's own thread is stuck in a call
        server.restart()
        assert request(server)[0] == 503


def test_with_no_trainer_or_another_programs_sender_it_serves_what_it_has(connect, tmp_path):  # noqa: F811
    sync, (server,) = connect("one")
    sync.send(version(0))
    sync.close()
    assert request(server) == (200, '"1"')
    with Sender(tmp_path / "sync"):
        server.restart()
        assert request(server) == (200, '"default"')


def test_another_server_at_the_same_address_is_neither_held_nor_written(connect):  # noqa: F811
    sync, _ = connect("one")
    sync.send(version(0))
    judge = Server("judge")
    try:
        assert request(judge) == (200, '"default"')
        sync.send(version(1))
        assert request(judge) == (200, '"default"') and "Dial" not in judge.calls
    finally:
        judge.kill()


def test_a_server_that_its_operator_has_paused_is_caught_up_only_once_it_runs(connect):  # noqa: F811
    sync, (server,) = connect("one")
    sync.send(version(0))
    with sync._turn:
        server.restart()
        server.engine.paused = True
    held = in_background(lambda: request(server))
    wait_until(lambda: server.calls.count("Inspect") >= 2)
    assert server.paused and not held.done()
    server.engine.paused = False
    assert held.result(20) == (200, '"1"')


@pytest.mark.parametrize("changes", [False, True])
def test_another_callers_work_on_the_weights_leaves_the_version_only_if_they_are_the_same(connect, changes):  # noqa: F811
    sync, (server,) = connect("one")
    sync.send(version(0))
    sync.close()
    server.agent.watch(after=False)
    server.model["w3"].data[5] += changes
    server.agent.watch(after=True)
    assert server.label == ("default" if changes else "1")


def test_the_same_number_for_other_weights_does_not_pass_a_server_that_missed_them(connect):  # noqa: F811
    sync, (_, two) = connect(min_servers=1, timeout=2)
    sync.send(version(0), version=5)
    sync.renumber()
    two.before["pause"] = two.refuse
    assert list(sync.send(version(1), version=5).left_out) == ["http://two"]
    assert two.agent.status.behind
    two.before.clear()
    assert request(two)[0] == 200 and two.holds(1)


@pytest.mark.parametrize(
    ("least", "status"), [("7", 200), (" 0", 200), ("8", 409), ("soon", 400), ("", 400), ("7.0", 400)]
)
def test_a_request_can_demand_a_version(connect, least, status):  # noqa: F811
    sync, (server,) = connect("one")
    sync.send(version(0), version=7)
    assert request(server, x_crosscard_min_version=least)[0] == status


def test_the_metrics_gain_the_version_and_the_counts(connect):  # noqa: F811
    sync, (server,) = connect("one")
    reports = [sync.send(version(number)) for number in range(2)]
    lines = request(server, "/metrics", method="GET")[1].splitlines()
    figures = {name: float(value) for name, value in (line.split() for line in lines if line.startswith("crosscard_"))}
    assert (figures["crosscard_version"], figures["crosscard_syncs_total"], lines[-1]) == (2, 2, '"2"')
    assert figures["crosscard_bytes_total"] == sum(report.wire_bytes for report in reports)
    assert figures["crosscard_pause_seconds_total"] == pytest.approx(sum(report.pause_seconds for report in reports))


def test_a_stream_is_stamped_wherever_its_pieces_are_cut(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSCARD_ADDRESS", str(tmp_path / "sync"))
    lines = [{"choices": [{"index": 0, "text": "é\n", "finish_reason": end}]} for end in (None, "length")]
    stream = (
        "".join(f"data: {json.dumps(each, ensure_ascii=False)}\n\n" for each in lines).encode() + b"data: [DONE]\n\n"
    )

    async def app(scope, receive, send):
        assert json.loads((await receive())["body"])["return_weight_versions"]
        for label, tokens in ("7", 1), ("7", 2), ("8", 1):
            stamps.wanted.get().extend(0, label, tokens)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        for start in range(0, len(stream), 7):
            await send({"type": "http.response.body", "body": stream[start : start + 7], "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    sync = Sync("one")
    try:
        events = request(sync.servers[0], body=b'{"return_weight_versions": true}', app=app)[1].split("\n\n")
    finally:
        sync.servers[0].kill()
    spans = [json.loads(event[6:])["choices"][0]["weight_versions"] for event in events[:2]]
    assert spans == [None, [{"version": "7", "start": 0, "end": 3}, {"version": "8", "start": 3, "end": 4}]]
    assert events[2:] == ["data: [DONE]", ""]


def test_the_requests_of_a_burst_share_one_look_and_pass_together(connect, monkeypatch):  # noqa: F811
    sync, (server,) = connect("one")
    sync.send(version(0))
    looks, passed, ask = [], [], server.front_end.ask_agents
    monkeypatch.setattr(server.front_end, "ask_agents", lambda call: looks.append(len(passed)) or ask(call))
    monkeypatch.setattr(gate, "_GATHER_SECONDS", 60)

    async def receive():
        return {"type": "http.request", "body": b"{}"}

    async def app(scope, receive, send):
        passed.append(scope)

    async def burst():
        one_gate, serving = gate.Gate(server.front_end), []
        for _ in range(8):
            scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": []}
            serving.append(asyncio.ensure_future(one_gate.serve(asgi.Request(scope, receive, None), app)))
            await asyncio.sleep(0)
        await asyncio.gather(*serving)

    asyncio.run(burst())
    assert (looks, len(passed)) == ([0], 8)
