"""One SGLang server at tensor parallel 2, with both of its keys: the contract, and what is particular to SGLang."""

import threading
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from crosscard import CrosscardError, DeadlineError, SGLangSync, UsageError
from tests.contract.servers import PROMPT, ServerContract, from_uniform, uniform
from tests.contract.trainer import backwards
from tests.sglang.serving import ADMIN_KEY, KEY, Served
from tests.vllm import models
from tests.vllm.doomed_trainer import interrupted, manifest
from tests.waiting import wait_until

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(900)]
LONG = 100


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    path = models.save_tiny("qwen", folder / "model", words=True)
    with Served(path, folder, "--tp-size", "2", SGLANG_CPU_OMP_THREADS_BIND="0|1") as server:
        yield server


@pytest.fixture
def connect(server, monkeypatch):
    monkeypatch.delenv("CROSSCARD_ADDRESS", raising=False)
    return partial(SGLangSync, server.url, api_key=ADMIN_KEY)


@pytest.fixture
def weights(server):
    return models.load(server.model).state_dict()


class TestContract(ServerContract):
    long_response = LONG


def test_only_the_admin_key_syncs_and_no_log_shows_it(server, connect, weights, monkeypatch):
    monkeypatch.delenv("SGLANG_ADMIN_API_KEY", raising=False)
    for key in (None, KEY):
        with connect(api_key=key) as sync, pytest.raises(UsageError, match="Set SGLANG_ADMIN_API_KEY"):
            sync.send(weights)
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", ADMIN_KEY)
    with connect(api_key=None) as sync:
        assert (len(sync.send(weights).paths), sync.model_name) == (2, server.user("/model_info")["served_model_name"])
    assert ADMIN_KEY not in server.log


def test_a_sync_takes_no_request_and_other_handlers_are_sglangs_own(server, connect, weights):
    with connect() as sync:
        sync.send(weights)
        seen = len(server.log)
        sync.send(weights)
        assert server.log[seen:].count('HTTP/1.1"') == 0
    with pytest.raises(urllib.error.HTTPError) as refusal:
        server.admin("/plugin_weight_update", {"handler": "another"})
    assert b"must run between begin_weight_update()" in refusal.value.read()


@pytest.mark.parametrize("pause", ["wait", "keep"])
def test_syncs_under_clients_that_never_stop(server, connect, weights, pause):
    done, versions = threading.Event(), [uniform(weights), weights]

    def client():
        return [frozenset(from_uniform(server.generate(PROMPT, 3))) for _ in iter(done.is_set, True)]

    with connect(pause=pause) as sync, ThreadPoolExecutor(4) as pool:
        sync.send(weights)
        clients = [pool.submit(client) for _ in range(4)]
        try:
            for number in range(10):
                sync.send(versions[number % 2])
                assert set(from_uniform(server.generate(PROMPT, 1))) == {number % 2 == 0}
        finally:
            done.set()
        seen = {response for each in clients for response in each.result()}
    assert frozenset().union(*seen) == {True, False}
    assert pause == "keep" or all(len(response) == 1 for response in seen)


def test_abort_ends_a_running_request(server, connect, weights):
    with connect(pause="abort") as sync, ThreadPoolExecutor(1) as client:
        sync.send(weights)
        response = client.submit(server.facts, PROMPT, LONG)
        wait_until(lambda: server.running)
        sync.send(uniform(weights))
        assert response.result()["finish_reason"]["type"] == "abort"
    assert all(from_uniform(server.generate(PROMPT, 2)))


def test_wait_first_ends_a_request_that_an_operators_pause_has_kept(server, connect, weights):
    with connect() as sync, ThreadPoolExecutor(1) as client:
        sync.send(weights)
        response = client.submit(server.generate, PROMPT, LONG)
        wait_until(lambda: server.running)
        server.admin("/pause_generation", {"mode": "in_place"})
        assert not response.done()
        sync.send(uniform(weights))
        assert not any(from_uniform(response.result()))
    assert not server.paused


def test_a_drain_past_the_deadline_leaves_the_server_running(server, connect, weights):
    with connect(timeout=3) as sync, ThreadPoolExecutor(1) as client:
        sync.send(weights)
        server.admin("/slow_down", {"forward_sleep_time": 0.1})
        try:
            response = client.submit(server.generate, PROMPT, LONG)
            wait_until(lambda: server.running)
            with pytest.raises(DeadlineError) as failure:
                sync.send(uniform(weights))
        finally:
            server.admin("/slow_down", {"forward_sleep_time": None})
        assert not failure.value.weights_touched
        assert not any(from_uniform(response.result()))
    wait_until(lambda: not server.paused)


@pytest.mark.usefixtures("unstaged")
def test_with_no_pause_a_failed_write_still_stops_the_server_until_the_next_sync(server, connect, weights):
    with connect(pause=None) as sync:
        server.admin("/pause_generation", {"mode": "retract"})
        sync.send(weights)
        assert server.paused
        server.ask_to_resume()
        with pytest.raises(ZeroDivisionError):
            sync.send(interrupted(backwards(weights), 0.9, lambda: 1 / 0), manifest(weights))
        wait_until(lambda: server.paused)
        with pytest.raises(urllib.error.HTTPError) as refusal:
            server.admin("/continue_generation")
        assert b"a sync failed after its first write" in refusal.value.read()
        sync.send(uniform(weights))
    assert all(from_uniform(server.generate(PROMPT, 2)))


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("/release_memory_occupation", "/resume_memory_occupation", "asleep"),
        ("/begin_weight_update", "/end_weight_update", "Another weight update is open"),
    ],
)
def test_weights_that_are_not_ours_to_write_are_refused(server, connect, weights, before, after, message):
    with connect() as sync:
        sync.send(weights)
        server.admin(before)
        try:
            with pytest.raises(UsageError, match=message) as refusal:
                sync.send(weights)
        finally:
            server.admin(after)
        assert not refusal.value.weights_touched
        wait_until(lambda: not server.paused)
        sync.send(weights)


def test_a_peft_model_is_merged(server, connect, tmp_path):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(models.load(server.model, torch.bfloat16), LoraConfig(target_modules="all-linear"))
    with connect(check="raise", delta=True) as sync:
        sync.send(model)
        next(models.training_steps(model, 1e-3))
        report = sync.send(model)
        assert (report.mode, report.changed > 0) == ("delta", True)
    model.merge_and_unload().save_pretrained(tmp_path)
    assert server.holds(tmp_path)


@pytest.mark.usefixtures("unstaged")
def test_a_rank_killed_between_writes_fails_the_sync_at_once(server, connect, weights):
    """The last to use the server, as it ends it."""
    (rank,) = [process for process in server.family if "scheduler_TP1" in " ".join(process.cmdline())]
    with connect() as sync:
        sync.send(weights)
        started = time.monotonic()
        with pytest.raises(CrosscardError) as failure:
            sync.send(interrupted(backwards(weights), 0.5, rank.kill), manifest(weights))
    assert time.monotonic() - started < 5
    assert failure.value.weights_touched
