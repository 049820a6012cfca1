"""GPT-2 at tensor parallel 2: exact syncs, bad input, and faults under a client that never stops generating.

CROSSCARD_TEST_FAULTS sets how many trainers are killed. The server is frozen half as often, and killed a quarter.
"""

import contextlib
import itertools
import multiprocessing
import os
import random
import socket
import threading
import time
from functools import partial

import psutil
import pytest
import torch

from crosscard import CrosscardError, DeadlineError, MismatchError, PeerLostError, UsageError, VLLMSync
from crosscard.link.waiting import in_background
from tests.vllm import doomed_trainer, models
from tests.vllm.doomed_trainer import VERSIONS, interrupted, manifest, version
from tests.vllm.serving import BACKEND, PROBE, Served, assert_exact_after_ten_deltas
from tests.waiting import wait_until

FAULTS = int(os.environ.get("CROSSCARD_TEST_FAULTS", "4"))
pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900 + 60 * FAULTS)]
TOKENS = [464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 13]
SHORT_TIMEOUT = 8
ENGINE = ("Worker_TP1", "EngineCore", "Worker_TP0")
"""The processes that a sync waits for."""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    flags = (*BACKEND, *PROBE, "--dtype", "bfloat16", "--tensor-parallel-size", "2")
    with Served(models.GPT2, folder, *flags, address=folder / "sync") as server:
        yield server


@pytest.fixture
def sync(server):
    with VLLMSync(server.url, address=server.address, delta=True) as sync:
        yield sync


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "gpt2.pt"
    torch.save({name: tensor.data.bfloat16() for name, tensor in models.load(models.GPT2).named_parameters()}, path)
    return path


@pytest.fixture(scope="module")
def outputs(server, saved):
    """What each whole version generates."""
    outputs = []
    with VLLMSync(server.url, address=server.address) as sync:
        for number in range(VERSIONS):
            sync.send(version(saved, number))
            outputs.append(server.generate(TOKENS, 4))
        first, second = version(saved, 0), version(saved, 1)
        sync.send(first | dict(list(second.items())[:8]))
        assert len({*outputs, server.generate(TOKENS, 4)}) == VERSIONS + 1  # a mix would be noticed
        sync.send(first)
    return outputs


@contextlib.contextmanager
def generating(server, outputs):
    """Generates all through the block, and fails on any output that is not one whole version's.

    Send no other request within it: on some CPUs, requests that share a batch are rounded differently.
    """
    seen, stop = [], threading.Event()

    def generate():
        while not stop.wait(0.05):
            try:
                seen.append(server.generate(TOKENS, 4, timeout=300))
            except OSError as error:
                seen.append(error)

    client = threading.Thread(target=generate, daemon=True)
    client.start()
    try:
        yield
    finally:
        stop.set()
    client.join()
    print(f"{len(seen)} responses, from {len(set(seen))} versions")
    assert seen
    assert set(seen) <= set(outputs)


def test_ten_deltas_equal_a_fresh_load(server, sync, tmp_path):
    assert_exact_after_ten_deltas(sync, models.load(models.GPT2), [server], tmp_path)


def test_log_probabilities_match_the_trainers(server, sync):
    model = models.load(models.GPT2)
    before = models.logprobs(model, TOKENS)
    next(models.training_steps(model, 1e-3))
    expected = models.logprobs(model.bfloat16().float(), TOKENS)
    sync.send(model)
    gap, moved = (server.logprobs(TOKENS) - expected).abs().mean(), (before - expected).abs().mean()
    print(f"server to trainer {gap:.3f}; the step moved them {moved:.3f}")
    assert gap < 0.25 < 2 < moved  # GPT-2's logits lie near -100, where bf16 steps by 0.5


def test_a_bit_flipped_in_the_server_is_repaired(server, sync, saved, outputs, tmp_path):
    weights = version(saved, 0)
    sync.send(weights)
    server.rpc("flip_bit_later", "transformer.h.3.attn.c_attn.weight", str(cue := tmp_path / "flip"))
    cue.touch()
    wait_until(lambda: len(list(tmp_path.glob("flip.*"))) == 2)
    assert sync.send(weights).repaired == ("transformer.h.3.attn.c_attn.weight",)
    assert server.generate(TOKENS, 4) == outputs[0]


def test_a_collective_leaves_the_workers_own_group_alone(server, saved, outputs):
    with VLLMSync(server.url, address=server.address, transport="gloo", delta=True) as sync:
        for number, mode in [(1, "dense"), (0, "delta")]:
            report = sync.send(version(saved, number))
            assert (report.mode, [path.split()[0] for path in report.paths]) == (mode, ["gloo", "gloo"])
            assert server.generate(TOKENS, 4) == outputs[number]


def test_bad_weights_are_refused_by_name_and_the_server_goes_on(server, sync, saved, outputs):
    weights = version(saved, 0)
    sync.send(weights)
    name = "transformer.h.0.mlp.c_proj.weight"
    for wrong, message in [
        (weights | {"transformer.extra": torch.ones(3)}, "transformer.extra"),
        (weights | {"transformer.h.0.extra.bias": torch.ones(3)}, "h.0.extra.bias"),  # which vLLM skips in silence
        (weights | {name: torch.ones(3074, 768)}, name),  # of which each worker finds its share
        ({other: tensor for other, tensor in weights.items() if other != name}, name),
    ]:
        with pytest.raises(MismatchError, match=message) as refusal:
            sync.send(wrong)
        assert not refusal.value.weights_touched
        assert not server.paused
    assert server.generate(TOKENS, 4) == outputs[0]


def test_an_http_caller_cannot_choose_where_workers_connect(server, sync, saved, outputs, tmp_path):
    sync.send(version(saved, 0))
    with socket.socket(socket.AF_UNIX) as local, socket.create_server(("127.0.0.1", 0)) as remote:
        local.bind(str(tmp_path / "other"))
        local.listen()
        for address in (local.getsockname(), f"tcp://127.0.0.1:{remote.getsockname()[1]}"):
            server.post("/init_weight_transfer_engine", {"init_info": {"address": address}})
            for call in {"type": "Connect"}, {"type": "Dial", "prepare": {}, "token": None}:
                assert (
                    "CROSSCARD_ADDRESS alone" in server.post("/v1/crosscard", call | {"address": address})["error"][1]
                )
        for listener in (local, remote):
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                listener.accept()
    server.post("/start_weight_update")  # and never finished
    assert sync.send(version(saved, 1)).mode == "delta"
    assert server.generate(TOKENS, 4) == outputs[1]


def test_sleeping_weights_are_refused_until_they_wake(server, sync, saved, outputs):
    sync.send(version(saved, 0))
    server.post("/sleep?level=1")
    with pytest.raises(UsageError, match="asleep") as refusal:
        sync.send(version(saved, 1))
    assert not refusal.value.weights_touched
    assert server.paused
    server.post("/wake_up")
    sync.send(version(saved, 0))

    server.post("/sleep?level=2")
    server.post("/wake_up?tags=weights")
    assert sync.send(version(saved, 1)).mode == "dense"
    assert server.paused  # its KV cache is still asleep
    server.post("/wake_up?tags=kv_cache")
    assert server.generate(TOKENS, 4) == outputs[1]


def test_vllms_trainer_factory_selects_crosscard(server, saved, outputs):
    from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, ModuleSource, WeightTransferTrainerFactory

    from crosscard.integrations.vllm.trainer_engine import CrosscardTrainerInitInfo

    model = models.load(models.GPT2)
    engine = WeightTransferTrainerFactory.trainer_init(
        CrosscardTrainerInitInfo(workers=2, address=server.address, delta=True, rank=0),
        client=HTTPVLLMWeightSyncClient(server.url),
        source=ModuleSource(model),
    )
    try:
        for number, mode in [(2, "dense"), (1, "delta")]:
            model.load_state_dict(version(saved, number), strict=False)
            engine.send_weights()
            assert engine.report.mode == mode
            assert server.generate(TOKENS, 4) == outputs[number]
    finally:
        engine.shutdown()


def test_a_trainer_killed_while_staging_leaves_the_server_running_on_its_last_version(server, saved, outputs):
    with generating(server, outputs):
        trainer = start_trainer(server, saved, 0, "delta", "kill", 0.9, 60, stage_mb=1024)
        trainer.join()
        assert trainer.exitcode == -9
        assert not server.paused
    assert server.generate(TOKENS, 4) == outputs[0]
    assert not server.status()["torn"]


def test_the_server_shows_the_version_and_commits_it_with_no_request(server, sync, saved, outputs):
    sync.send(version(saved, 0), version=7)
    requests = len(server.log)
    report = sync.send_async(version(saved, 1), version=120).result(60)
    assert (report.version, report.mode, report.staged) == (120, "delta", True)
    assert 0 < report.pause_seconds < report.seconds
    assert "HTTP/1.1" not in server.log[requests:]
    assert server.get("/weight_info") == {"weight_version": "120"}
    assert server.status()["version"]["number"] == 120
    assert server.generate(TOKENS, 4) == outputs[1]


@pytest.mark.usefixtures("unstaged")
def test_a_stream_that_raises_leaves_the_server_paused_until_the_next_sync(server, sync, saved, outputs):
    def run_out_of_memory():
        raise torch.OutOfMemoryError("in the trainer")

    with generating(server, outputs):
        sync.send(version(saved, 0))
        weights = version(saved, 1)
        with pytest.raises((torch.OutOfMemoryError, CrosscardError), match="in the trainer"):
            sync.send(interrupted(weights, 0.6, run_out_of_memory), manifest(weights))
        assert server.paused
        with pytest.raises(MismatchError):  # a refusal must not resume it either
            sync.send({"nothing": torch.ones(1)})
        assert server.paused
        for route in ("/resume", "/sleep?level=1&mode=wait", "/wake_up"):
            server.post(route)
            assert server.paused
        assert "must stay paused" in server.log
        assert sync.send(weights).mode == "dense"
    assert server.generate(TOKENS, 4) == outputs[1]


def wait_until_stopped(trainer):
    wait_until(lambda: psutil.Process(trainer.pid).status() == psutil.STATUS_STOPPED or not trainer.is_alive(), 300)


def start_trainer(server, *arguments, stage_mb):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([doomed_trainer.__name__])
    trainer = context.Process(target=doomed_trainer.run, args=(server.url, server.address, *arguments, stage_mb))
    trainer.start()
    return trainer


@pytest.mark.wide
def test_trainers_are_killed_and_frozen_and_the_next_one_carries_on(server, saved, outputs):
    seeded = random.Random(6)
    faults = [(("dense", "delta")[n % 2], ("kill", "timed kill")[n // 2 % 2]) for n in range(FAULTS)]
    with generating(server, outputs):
        for mode, fault in [*faults, ("delta", "freeze")]:
            first, share = seeded.randrange(VERSIONS), seeded.random()
            timeout = SHORT_TIMEOUT if fault == "freeze" else 60
            # A timed kill finds a version staging, staged or being committed. The others come after its first write.
            stage_mb = 1024 if fault == "timed kill" else 0
            share = share if fault == "timed kill" else 0.3 + 0.7 * share
            trainer = start_trainer(server, saved, first, mode, fault, share, timeout, stage_mb=stage_mb)
            if fault == "freeze":
                wait_until_stopped(trainer)
            else:
                trainer.join()
            since = time.monotonic()
            torn = server.status()["torn"]  # answered once the workers have given up on the trainer
            assert time.monotonic() - since < 5 + (timeout if fault == "freeze" else 0)
            trainer.kill()
            trainer.join()
            assert trainer.exitcode == -9
            assert torn or fault == "timed kill"
            assert server.paused or not torn
        with VLLMSync(server.url, address=server.address) as sync:
            sync.send(version(saved, 2))
    assert server.generate(TOKENS, 4) == outputs[2]


@pytest.mark.usefixtures("unstaged")
def test_a_worker_frozen_between_writes_leaves_the_server_paused(server, saved, outputs):
    worker, weights = server.process("Worker_TP1"), version(saved, 1)
    with generating(server, outputs), VLLMSync(server.url, address=server.address, timeout=SHORT_TIMEOUT) as sync:
        sync.send(version(saved, 0))
        try:
            with pytest.raises(DeadlineError) as failure:
                sync.send(interrupted(weights, 0.3, worker.suspend), manifest(weights))
        finally:
            worker.resume()
        assert failure.value.weights_touched
        assert server.paused
        sync.send(weights)
    assert server.generate(TOKENS, 4) == outputs[1]


def sync_until_struck(sync, saved, blow, share):
    """Syncs on and on, and calls `blow` that far into a sync. Returns the error, and how long it took."""
    versions, struck = [version(saved, number) for number in range(VERSIONS)], []
    sync.send(versions[0])
    timer = threading.Timer(share * sync.send(versions[1]).seconds, lambda: (struck.append(time.monotonic()), blow()))
    timer.start()
    with pytest.raises(CrosscardError) as failure:
        for weights in itertools.islice(itertools.cycle(versions), 2, 20):
            sync.send(weights)
    timer.join()
    return failure.value, time.monotonic() - struck[0]


def server_faults(processes, count, seed):
    """Each of `processes` in turn, in delta and dense syncs, at seeded moments."""
    seeded, parts = random.Random(seed), itertools.product((True, False), processes)
    return [(delta, part, seeded.random()) for delta, part in itertools.islice(itertools.cycle(parts), count)]


@pytest.mark.parametrize(("delta", "part", "share"), server_faults(ENGINE, FAULTS // 2, seed=7))
@pytest.mark.wide
def test_a_frozen_server_fails_the_sync_at_its_deadline(server, saved, outputs, delta, part, share):
    victim = server.process(part)
    options = {"address": server.address, "delta": delta, "timeout": SHORT_TIMEOUT}
    with generating(server, outputs), VLLMSync(server.url, **options) as sync:
        try:
            error, seconds = sync_until_struck(sync, saved, victim.suspend, share)
        finally:
            victim.resume()
        print(f"frozen {part}: {seconds:.2f} s to {error!r}")
        assert isinstance(error, DeadlineError)
        assert seconds < SHORT_TIMEOUT + 2
        torn = server.status()["torn"]
        if not error.weights_touched:
            wait_until(lambda: not server.paused)
        assert not torn or (server.paused and error.weights_touched)
        assert sync.send(version(saved, 1)).mode == "dense"
    assert server.generate(TOKENS, 4) == outputs[1]


def test_a_frozen_front_end_holds_up_no_sync(server, saved, outputs, sync):
    sync.send(version(saved, 0))
    (front_end := server.process("front end")).suspend()
    try:
        assert sync.send(version(saved, 1)).mode == "delta"
    finally:
        front_end.resume()
    assert server.generate(TOKENS, 4) == outputs[1]


def test_a_killed_server_fails_the_sync_at_once(server, saved, outputs):
    """Last, as it ends the server. A request of the policy check's is under way too."""

    def decode_on_and_on(asked):
        while True:
            asked.decode(TOKENS, 2, seed=0)

    faults = server_faults((*ENGINE, "front end"), FAULTS // 4, seed=8)
    for number, (delta, part, share) in enumerate(faults, 1):
        with VLLMSync(server.url, address=server.address, delta=delta) as sync:
            decoding = in_background(partial(decode_on_and_on, sync.servers[0]))
            error, seconds = sync_until_struck(sync, saved, server.process(part).kill, share)
            print(f"killed {part}: {seconds:.2f} s to {error!r}")
            assert isinstance(error, PeerLostError)
            assert seconds < 5
            assert isinstance(decoding.exception(60), PeerLostError)
            if number < len(faults):  # a start takes a minute; test_servers.py has one in every run
                server.kill()
                server.start().wait()
                assert sync.send(version(saved, 1)).mode == "dense"
                assert server.generate(TOKENS, 4) == outputs[1]
