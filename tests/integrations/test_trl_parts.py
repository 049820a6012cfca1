"""The parts of the TRL integration that need no TRL."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

import crosscard
from crosscard import MismatchError, PeerLostError, Report, UsageError
from crosscard.integrations.trl import devices, metrics, trainer
from crosscard.integrations.trl.block import SpooledBlock, StreamedBlock
from crosscard.integrations.trl.watch import Watch
from crosscard.trainer.guard import PolicyGuard
from tests.vllm import models


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in (*devices._MASKS, "CROSSCARD_TRAINER_CARDS", "CROSSCARD_SERVER_URL", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


def test_an_old_trl_is_refused_by_its_version(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", SimpleNamespace(__version__="1.10.2", __spec__=ModuleSpec("trl", None)))
    with pytest.raises(UsageError, match=r"TRL 1\.10\.2"):
        crosscard.enable_trl()


def test_colocate_mode_is_refused_by_name():
    with pytest.raises(UsageError, match="vllm_mode='colocate'"):
        trainer._configure(SimpleNamespace(use_vllm=True, vllm_mode="colocate"))


def test_a_trainer_takes_the_launchers_server_and_no_data_parallel(monkeypatch):
    monkeypatch.setenv("CROSSCARD_SERVER_URL", "http://127.0.0.1:1,http://127.0.0.1:2")
    monkeypatch.setenv("CROSSCARD_TRAINER_CARDS", "1")
    config = SimpleNamespace(use_vllm=True, vllm_mode="server", vllm_server_base_url=None, n_gpu=2)
    trainer._configure(config)
    assert (config.vllm_server_base_url, config._n_gpu) == ("http://127.0.0.1:1", 1)


@pytest.mark.parametrize(
    ("variables", "changes"),
    [
        ({"CROSSCARD_TRAINER_CARDS": "1"}, {"device_map": {"": 0}}),
        ({"CROSSCARD_TRAINER_CARDS": "2"}, {"max_memory": {0: 5, 1: 5}}),
        ({"CROSSCARD_TRAINER_CARDS": "2", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, {"device_map": {"": 1}}),
        ({"ZE_AFFINITY_MASK": "0,1", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, {"device_map": {"": 1}}),
        ({"ZE_AFFINITY_MASK": "0,1"}, {}),
        ({}, {"device_map": {"": 0}}),
    ],
)
def test_an_automatic_device_map_keeps_to_the_trainers_cards(variables, changes, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    monkeypatch.setattr(torch.xpu, "mem_get_info", lambda index: (5, 12))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert devices.placement({"device_map": "auto"}) == {"device_map": "auto"} | changes
    assert devices.placement({"device_map": {"": "cpu"}}) == {"device_map": {"": "cpu"}}


@pytest.mark.gpu
def test_a_model_with_an_automatic_map_loads_onto_the_trainers_card(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSCARD_TRAINER_CARDS", "1")
    assert devices.placement({"device_map": "auto"}) == {"device_map": {"": 0}}
    pytest.importorskip("accelerate")
    from transformers import AutoModelForCausalLM, PreTrainedModel

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", vars(PreTrainedModel)["from_pretrained"])  # for its undo
    devices.DEVICE_MAP.apply_now()
    model = AutoModelForCausalLM.from_pretrained(models.save_tiny("qwen", tmp_path), device_map="auto")
    assert {parameter.device.index for parameter in model.parameters()} == {0}


@pytest.mark.parametrize(("cards", "message"), [("1", "Local rank 1"), ("0", "is '0'"), ("0,1", "is '0,1'")])
def test_a_rank_with_no_card_and_a_bad_count_are_refused(cards, message, monkeypatch):
    monkeypatch.setenv("CROSSCARD_TRAINER_CARDS", cards)
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(UsageError, match=message):
        devices.trainer_cards()


def test_metrics_are_means_over_the_syncs_since_the_last_log():
    metrics.record(Report(1, "dense", 100, 3.0))
    metrics.record(Report(2, "delta", 10, 1.0, changed=0.02, stages={"http": 0.5}))
    figures = {"version": 2, "seconds": 2, "wire_bytes": 55, "delta": 0.5, "changed": 0.02, "repaired": 0}
    assert metrics.take() == {f"crosscard/{name}": value for name, value in (figures | {"stages/http": 0.5}).items()}
    assert metrics.take() == {}


def collect(tensors, manifest):
    return {name: tensor.tolist() for name, tensor in tensors}


@pytest.mark.parametrize("where", ["cpu", pytest.param("card", marks=pytest.mark.gpu)])
def test_blocks_take_each_tensor_before_its_memory_is_reused(where):
    device = "cpu" if where == "cpu" else torch.accelerator.current_accelerator()
    first = SpooledBlock(collect)
    for block in (first, StreamedBlock(collect, first.manifest)):
        reused = torch.zeros(2, device=device)
        for number in range(3):
            block.push(str(number), reused.fill_(number))
        assert block.finish() == {"0": [0, 0], "1": [1, 1], "2": [2, 2]}
    assert first.manifest[2] == ("2", torch.float32, (2,), None)


def test_a_block_whose_sync_fails_runs_to_its_end_and_then_raises():
    def refuse(tensors, manifest):
        next(tensors)
        raise MismatchError("refused")

    block = StreamedBlock(refuse, [])
    for number in range(3):
        block.push(str(number), torch.zeros(1))
    with pytest.raises(MismatchError):
        block.finish()


def test_an_abandoned_block_fails_its_sync():
    endings = []

    def send(tensors, manifest):
        try:
            endings.append(collect(tensors, manifest))
        except PeerLostError as error:
            endings.append(str(error))
            raise

    block = StreamedBlock(send, [])
    block.push("w", torch.zeros(1))
    block.abandon()
    assert endings == [str(PeerLostError("The weight_update() block raised before its last tensor."))]


def watch_of(mode, *servers):
    guard = PolicyGuard(None, None, mode)
    return Watch(guard, lambda message: guard.complain(message, servers))


def test_each_reason_for_a_dense_sync_is_a_warning_once(caplog):
    watch = watch_of("warn")
    reasons = ["the first sync is dense", None, "about 9.5% changed", "about 12.1% changed", "vLLM repacks 'w'"]
    for version, reason in enumerate(reasons, 1):
        watch.report(Report(version, "dense" if reason else "delta", 0, 0.0, dense_reason=reason))
    assert caplog.messages == [f"Version {number} was sent dense: {reasons[number - 1]}." for number in (3, 5)]


GAP = "sampling/sampling_logp_difference/mean"


def test_a_wide_gap_in_the_samples_is_reported_as_check_asks(caplog):
    watch = watch_of("warn")
    for gap, temperature in [(0.03, 1.0), (0.3, 0.2), (4.0, 1.0), (4.5, 1.0)]:
        watch.logs({GAP: gap}, SimpleNamespace(temperature=temperature), None)
    assert [f"{GAP} is 4," in message for message in caplog.messages] == [True]
    halted, neutral = [], SimpleNamespace(top_k=0, top_p=1.0, min_p=None, repetition_penalty=1.0)
    with pytest.raises(MismatchError, match="does not sample from the trainer's policy"):
        watch_of("raise", SimpleNamespace(ask=lambda *call: halted.append(call))).logs({GAP: 4.0}, neutral, None)
    assert len(halted) == 1


@pytest.mark.parametrize(
    ("settings", "model", "cause"), [({"top_k": 5}, None, "top_k"), ({}, torch.nn.Dropout(0.1), "dropout")]
)
def test_a_gap_that_the_scripts_own_settings_explain_stops_no_run(settings, model, cause, caplog):
    watch_of("raise").logs({GAP: 4.0}, SimpleNamespace(**settings), model)
    assert f"That may be from {cause}." in caplog.text


def test_a_gap_in_samples_that_lag_is_a_warning(caplog):
    watch_of("raise").logs({GAP: 4.0, "crosscard/lag": 1.0}, SimpleNamespace(), None)
    assert "That may be from the samples' lag." in caplog.text
