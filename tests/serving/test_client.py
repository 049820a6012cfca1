"""Syncs into servers that are not vLLM, built from `server` and `trainer` alone."""

import threading
from concurrent.futures import Future

import pytest
import torch

from crosscard import DeadlineError, MismatchError, PeerLostError, UsageError
from crosscard.link.waiting import in_background
from crosscard.protocol import Commit, Dial, Prepare, Version
from crosscard.sync.device import Device
from crosscard.sync.sender.handle import Handle
from crosscard.sync.weights import manifest_of
from tests.serving.servers import Server, Sync, version
from tests.waiting import wait_until


@pytest.fixture(scope="module", autouse=True)
def traced_once():
    """The first trace in a process imports much of torch, which would outlast the short timeouts here."""
    (server := Server("any")).worker.target.accept(manifest_of(version(0)))
    server.kill()


@pytest.fixture
def connect(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSCARD_ADDRESS", str(tmp_path / "sync"))
    made = []

    def connect(urls="one, two", **options):
        made.append(Sync(urls, delta=True, **options))
        return made[-1], made[-1].servers

    yield connect
    for sync in made:
        sync.close()
        for server in sync.servers:
            server.kill()


def stream(weights, fault=lambda: None):
    """Backwards, so that each tensor takes a frame of its own. `fault` is called before the last."""
    for number, item in enumerate(reversed(weights.items()), 1):
        if number == len(weights):
            fault()
        yield item


def manifest(weights):
    return [(name, tensor.dtype, tensor.shape) for name, tensor in weights.items()]


@pytest.mark.parametrize("pause", ["wait", None])
def test_a_commit_is_answered_once_and_before_the_agents_thread_wakes(connect, pause):
    sync, (server,) = connect("one", pause=pause, timeout=5)
    sync.send(version(0))
    run, woken = server.engine.run, threading.Event()
    server.engine.run = lambda work: (run(work), woken.wait(30))[0]
    sync.send(version(1))
    woken.set()
    assert sync.send(version(2)).version == 3
    assert server.holds(2) and server.engine.agent.status.totals["syncs"] == 3


def test_every_server_is_paused_written_and_resumed(connect):
    sync, servers = connect()
    assert sync.send(version(0)).mode == "dense"
    report = sync.send(version(1))
    assert (report.mode, report.verified, report.staged, report.unstaged_reason) == ("delta", "weights", True, None)
    for server in servers:
        assert server.holds(1)
        assert server.calls[-4:] == ["pause", "clear_caches", "Commit", "resume"]


def test_a_wrong_shape_is_refused_before_any_pause(connect):
    sync, servers = connect()
    with pytest.raises(MismatchError, match="'w0'"):
        sync.send(version(0) | {"w0": torch.zeros(3, 3)})
    assert not any("pause" in server.calls for server in servers)


def test_a_failure_while_staging_leaves_the_servers_running_on_their_last_version(connect):
    sync, servers = connect()
    sync.send(version(0))
    with pytest.raises(ZeroDivisionError) as failure:
        sync.send(stream(version(1), lambda: 1 / 0), manifest(version(1)))
    assert not getattr(failure.value, "weights_touched", False)
    assert all(server.holds(0) and server.calls.count("pause") == 1 and not server.paused for server in servers)
    sync.send(version(2))
    assert all(server.holds(2) for server in servers)


@pytest.mark.parametrize("limit", ["0", "1"])
def test_a_version_too_large_to_stage_goes_on_in_the_pause_and_says_so(connect, monkeypatch, limit):
    monkeypatch.setenv("CROSSCARD_STAGE_MB", limit)
    sync, servers = connect()
    report = sync.send(stream(version(0)), manifest(version(0)))
    assert not report.staged
    assert f"the {limit} MiB" in report.unstaged_reason
    assert all(server.holds(0) for server in servers)
    assert sync.send(version(1)).staged == (limit == "1")  # a delta fits
    assert all(server.holds(1) for server in servers)


def test_a_server_that_is_refused_its_staging_memory_does_without(connect, monkeypatch):
    empty = Device.empty

    def refuse(device, size, *dtype):
        if size and threading.current_thread().name == "crosscard-stage":
            raise torch.OutOfMemoryError("full")
        return empty(device, size, *dtype)

    monkeypatch.setattr(Device, "empty", refuse)
    sync, (server,) = connect("one")
    assert not sync.send(version(0)).staged
    assert server.holds(0)


def test_a_failure_past_the_staging_area_leaves_the_servers_paused(connect, monkeypatch):
    monkeypatch.setenv("CROSSCARD_STAGE_MB", "0")
    sync, servers = connect()
    with pytest.raises(ZeroDivisionError) as failure:
        sync.send(stream(version(0), lambda: 1 / 0), manifest(version(0)))
    assert failure.value.weights_touched
    assert all(server.paused for server in servers)


def test_the_servers_are_paused_at_once_and_one_failed_resume_holds_up_no_other(connect):
    sync, (one, two) = connect()
    together = threading.Barrier(2, timeout=20)
    one.before["pause"] = two.before["pause"] = together.wait
    one.before["resume"] = one.refuse
    with pytest.raises(PeerLostError, match="one"):
        sync.send(version(0))
    wait_until(lambda: not two.paused)
    assert two.holds(0)


@pytest.mark.parametrize("value", [float("nan"), float("-inf"), 3.4e38])  # the last only after the cast
@pytest.mark.parametrize("first", [True, False])
def test_a_value_that_is_not_finite_is_refused_by_name_before_any_pause(connect, value, first):
    sync, (server,) = connect("one")
    weights = {name: tensor.float() for name, tensor in version(0).items()}
    if not first:
        sync.send(weights)
    weights["w5"][77], server.calls[:] = value, []
    with pytest.raises(UsageError, match="'w5' holds a NaN or an infinity") as refusal:
        sync.send(weights)
    assert not refusal.value.weights_touched
    assert "pause" not in server.calls
    assert first or server.holds(0)
    sync.send(version(1))
    assert server.holds(1)


def test_versions_are_the_callers_and_must_grow(connect):
    sync, servers = connect()
    assert sync.send(version(0), version=120).version == 120
    for wrong in (120, 3, -1, 121.0, "121", True):
        with pytest.raises(UsageError, match="from 121 up"):
            sync.send(version(1), version=wrong)
    assert [server.label for server in servers] == ["120", "120"]
    report = sync.send(version(1))
    assert (report.version, report.mode) == (121, "delta")


def test_send_async_returns_before_the_pause_and_versions_commit_in_order(connect):
    sync, (server,) = connect("one")
    weights, drained = version(0), threading.Event()
    sync.send(weights)
    server.before["pause"] = lambda: drained.wait(20)
    weights["w0"].copy_(version(1)["w0"])
    first = sync.send_async(weights | version(1) | {"w0": weights["w0"]})
    weights["w0"].zero_()
    with pytest.raises(DeadlineError, match="goes on"):
        first.result(0.05)
    assert server.holds(0)
    drained.set()
    assert first.result(20).version == 2
    assert server.holds(1)
    handles = [sync.send_async(version(number)) for number in (2, 0, 3)]
    sync.close()
    assert [handle.result(0).version for handle in handles] == [3, 4, 5]
    assert server.holds(3)


@pytest.mark.parametrize("next_call", ["send", "send_async", "close"])
def test_an_error_that_nobody_asked_for_comes_from_the_next_call_once(connect, next_call):
    sync, (server,) = connect("one")
    sync.send(version(0))
    server.before["clear_caches"] = server.refuse
    sync.send_async(version(1))
    with pytest.raises(PeerLostError, match="one is down"):
        getattr(sync, next_call)(*[version(2)][: next_call != "close"])
    assert server.holds(0)
    wait_until(lambda: not server.paused)
    server.before.clear()
    sync.send(version(2))
    assert server.holds(2)


@pytest.mark.parametrize("as_stream", [False, True])
def test_a_server_that_joins_or_restarts_costs_the_others_no_delta(connect, as_stream):
    sync, servers = connect("one")

    def send(number):
        weights = version(number)
        report = sync.send(iter(weights.items()) if as_stream else weights, manifest(weights))
        assert all(server.holds(number) and not server.paused for server in servers)
        return report.mode, report.caught_up

    send(0)
    sync.add_server("two")
    assert send(1) == ("delta", ("http://two",))
    assert send(2) == ("delta", ())
    servers[0].restart()
    assert send(3) == ("delta", ("http://one",))
    assert send(4) == ("delta", ())


def test_by_default_one_lost_server_fails_the_sync_for_all(connect):
    sync, (one, two) = connect()
    sync.send(version(0))
    with pytest.raises(PeerLostError):
        sync.send(stream(version(1), two.kill), manifest(version(1)))
    assert one.holds(0)
    assert not one.paused


@pytest.mark.parametrize("moment", ["Dial", "pause", "Commit", "resume"])
def test_an_engine_that_fails_in_its_own_words_is_a_lost_server(connect, moment):
    def fail():
        raise RuntimeError("Executor failed.")  # as vLLM's does once a worker has died

    sync, (server,) = connect("one")
    server.before[moment] = fail
    with pytest.raises(PeerLostError, match="Executor failed"):
        sync.send(version(0))


def test_a_server_hears_of_a_sync_before_the_trainer_reads_its_weights(connect):
    def weights():
        wait_until(warned.is_set)
        yield from version(1).items()

    sync, (server,) = connect("one")
    sync.send(version(0))
    server.engine.look_ahead = (warned := threading.Event()).set
    sync.send(weights(), manifest(version(1)))
    assert server.holds(1)


def test_a_look_ahead_does_not_vouch_for_a_manifest_that_came_after_it(monkeypatch):
    target, looks = (server := Server("any")).worker.target, []
    server.kill()
    monkeypatch.setattr(target, "_inspect", lambda: looks.append(None))
    for between, expected in (lambda: None, 1), (lambda: target.accept(manifest_of(version(0))), 2):
        looks.clear()
        target.check_ahead(lambda: True)
        between()
        target.check()
        assert len(looks) == expected


def test_a_worker_that_is_shut_down_while_it_stages_is_a_lost_server(connect):
    def shut_down():
        wait_until(staging.is_set)
        server.worker.close()

    sync, (server,) = connect("one")
    sync.send(version(0))
    subscriber, staging = server.worker._receiver._connection.subscriber, threading.Event()
    stage = subscriber.stage
    subscriber.stage = lambda *arguments: staging.set() or stage(*arguments)
    with pytest.raises(PeerLostError):
        sync.send(stream(version(1), shut_down), manifest(version(1)))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("moment", ["before", "staging", "pause", "Commit", "resume"])
def test_with_min_servers_the_others_commit_and_the_lost_one_catches_up(connect, fault, moment):
    sync, (one, two, three) = connect("one, two, three", min_servers=2, timeout=1.5)
    sync.send(version(0))
    strike = getattr(two, fault)
    if moment == "before":
        strike()
    two.before[moment] = strike
    report = sync.send(stream(version(1), strike if moment == "staging" else lambda: None), manifest(version(1)))
    assert (report.mode, list(report.left_out)) == ("delta", ["http://two"])
    assert all(server.holds(1) and not server.paused for server in (one, three))
    assert two.holds(0) or two.holds(1)
    two.restart()
    report = sync.send(version(2))
    assert (report.mode, report.left_out, report.caught_up) == ("delta", {}, ("http://two",))
    assert all(server.holds(2) and not server.paused for server in (one, two, three))


def test_a_worker_that_acts_late_on_a_request_to_connect_is_not_kept_waiting(connect, tmp_path):
    sync, _ = connect()
    sync.send(version(0))
    late = Server("late")
    try:
        with pytest.raises(PeerLostError):
            in_background(lambda: late.worker.connect(Dial(Prepare("old"), str(tmp_path / "sync"), None))).result(20)
    finally:
        late.kill()
    assert sync.send(version(1)).mode == "delta"


def test_with_min_servers_one_that_was_never_up_is_named_and_too_few_is_an_error(connect):
    sync, (one, two, three) = connect("one, two, three", min_servers=2, timeout=1.5)
    three.kill()
    assert sync.send(version(0)).left_out == {"http://three": str(PeerLostError("http://three is down"))}
    two.kill()
    with pytest.raises(PeerLostError, match="Only 1 of min_servers=2"):
        sync.send(version(1))
    assert one.holds(0)


@pytest.mark.parametrize("minimum", [0, -1, 1.5, True, "2", 3])
def test_a_bad_min_servers_is_refused(connect, minimum):
    with pytest.raises(UsageError, match="min_servers is"):
        connect(min_servers=minimum)[0].send(version(0))


def test_a_pause_that_is_still_draining_when_the_sync_fails_is_undone(connect):
    sync, (one, two) = connect()
    sync.send(version(0))
    one.engine.draining, one.before["pause"] = Future(), two.kill
    with pytest.raises(PeerLostError) as failure:
        sync.send(version(1))
    assert not failure.value.weights_touched
    wait_until(lambda: one.calls[-2:] == ["pause", "resume"])
    assert one.holds(0)


def test_a_drain_past_its_deadline_is_undone_even_if_the_trainer_is_frozen(connect):
    sync, (server,) = connect("one")
    sync.send(version(0))
    server.engine.draining = Future()
    answer = server.agent.answer(Commit(Version("run", 2), "wait", 0.05))
    assert (answer.error[0], server.paused, server.label) == ("DeadlineError", False, "1")


def test_a_sync_that_was_interrupted_between_its_halves_does_not_cost_the_next_its_servers(connect, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    sync, servers = connect(timeout=10)
    sync.send(version(0))
    with monkeypatch.context() as patch:
        patch.setattr(Handle, "__init__", interrupt)
        with pytest.raises(KeyboardInterrupt):
            sync.send_async(version(1))
    sync.send(version(2))
    assert all(server.holds(2) and not server.paused for server in servers)


def test_a_version_that_a_server_runs_is_not_numbered_again_after_a_failure(connect):
    sync, (one, two) = connect()
    sync.send(version(0))
    two.before["resume"] = two.refuse
    with pytest.raises(PeerLostError):
        sync.send(version(1))
    assert one.label == "2"
    two.before.clear()
    assert sync.send(version(2)).version == 3


def test_a_version_that_failed_may_be_sent_again_under_its_number(connect):
    sync, (server,) = connect("one")
    server.before["resume"] = server.refuse
    with pytest.raises(PeerLostError):
        sync.send(version(0), version=7)
    server.before.clear()
    assert sync.send(version(0), version=7).version == 7
    assert sync.send(version(1)).version == 8
