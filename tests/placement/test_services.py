"""Roles that get no weights, replicas that are not of one model, and roles that share a card."""

import os
import signal

import pytest

from crosscard import UsageError
from crosscard.placement.names import Layout
from tests.placement.roles import SERVER, python
from tests.placement.test_plan import MASK, OFFSET, added, planned
from tests.ports import free_port

JUDGE = "vllm serve Judge"


def test_a_judge_gets_a_card_and_a_port_and_nothing_of_the_sync():
    roles = planned(services=[JUDGE], lora=True, environ={"CROSSCARD_ADDRESS": "/run/sync"}).roles
    assert list(roles) == ["server", "service", "trainer"]
    assert roles["service"].command == ("vllm", "serve", "Judge", "--host", "127.0.0.1", "--port", "8001")
    assert roles["service"].env == {MASK: "2", "CROSSCARD_ADDRESS": None}
    urls = [roles["trainer"].env[f"CROSSCARD_{kind}_URL"] for kind in ("SERVER", "SERVICE")]
    assert urls == ["http://127.0.0.1:8000", "http://127.0.0.1:8001"]


@pytest.mark.parametrize(
    ("device", "hidden"), [("xpu", {"ONEAPI_DEVICE_SELECTOR": "!level_zero:*"}), ("cuda", {"CUDA_VISIBLE_DEVICES": ""})]
)
def test_any_other_service_sees_no_card_unless_it_names_one(device, hidden):
    assert planned(services=["python env.py"], device=device).roles["service"].env == hidden


def test_under_layout_index_only_a_known_server_goes_unmasked():
    services = [JUDGE, "python reward.py --port 9000", "python env.py"]
    roles = planned(services=services, service_cards=["2", "3", "none"], layout=Layout.INDEX).roles
    assert (roles["service"].env, roles["service2"].env, roles["service3"].cards) == ({OFFSET: "2"}, {MASK: "3"}, ())
    assert roles["trainer"].env["CROSSCARD_SERVICE_URL"] == "http://127.0.0.1:8001,http://127.0.0.1:9000"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"services": [JUDGE], "service_cards": ["0"], "trainer_cards": "0"}, "trainer and service overlap"),
        ({"services": [JUDGE, JUDGE], "service_cards": ["2"]}, "Got 2 --service and 1 --service-cards"),
        ({"services": [f"{MASK}=2 python env.py"]}, "use --service-cards"),
        ({"services": ["env.sh --port 80"], "server": "vllm serve M --port 80"}, "both have --port 80"),
    ],
)
def test_a_service_that_cannot_be_placed_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        planned(**options)


@pytest.mark.parametrize(
    "second",
    [JUDGE, "vllm serve --port 9 Judge", "trl vllm-serve --model Judge", "sglang serve --model-path Judge"],
)
def test_a_second_server_of_another_model_is_pointed_to_service(second):
    with pytest.raises(UsageError, match=r"server serves 'M' and server2 'Judge'.*as --service"):
        planned(["vllm serve M", second])
    assert len(planned(["vllm serve M", second], trainer=None).roles) == 2  # nothing would overwrite it


def test_two_spellings_of_one_model_are_replicas(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (cached := tmp_path / "models--Org--M" / "snapshots" / "abc").mkdir(parents=True)
    (tmp_path / "model").mkdir()
    (tmp_path / "link").symlink_to("model")
    for spellings in ("model", f"{tmp_path}/model/", "--enforce-eager ./link"), ("Org/M", "org/m", cached):
        assert len(planned([f"vllm serve {each}" for each in spellings]).roles) == 4


def test_one_card_is_enough_with_share_cards():
    with pytest.raises(UsageError, match="With --share-cards"):
        planned(visible="0")
    roles = planned(visible="0", share_cards=True).roles
    assert (roles["server"].cards, roles["trainer"].cards) == ((0,), (0,))
    assert roles["server"].command[-2:] == ("--gpu-memory-utilization", "0.3")
    crowded = planned(visible="0", share_cards=True, services=[JUDGE, JUDGE]).roles
    assert [role.command[-1] for role in crowded.values()] == ["0.23", "0.23", "0.23", "t.py"]


@pytest.mark.parametrize("own", ["--gpu-memory-utilization 0.5", "--gpu_mem=0.5", "--device-memory-utilization 0.5"])
def test_a_memory_share_of_the_users_or_a_card_of_its_own_is_left_alone(own):
    assert "utilization" not in added(f"vllm serve M {own}", visible="0", share_cards=True)
    assert "utilization" not in added(share_cards=True)


def test_on_the_cpu_a_server_leaves_the_trainer_memory():
    assert added(device="cpu").endswith("--gpu-memory-utilization 0.3")
    assert "utilization" not in added(device="cpu", trainer=None)


@pytest.mark.parametrize("server", ["VLLM_CPU_KVCACHE_SPACE=1 vllm serve M", "vllm serve M --kv-cache-memory-bytes 1G"])
def test_on_the_cpu_a_cache_of_the_users_size_needs_no_share(server):
    assert "utilization" not in added(server, device="cpu")


@pytest.mark.slow
def test_a_service_is_awaited_and_its_death_ends_the_run(start):
    service = python(SERVER.replace(":= 200", ":= 405"), "--port", port := free_port())
    trainer = python("import os, time; print(os.environ['CROSSCARD_SERVICE_URL']); print('pid', 1); time.sleep(600)")
    run = start("--service", service, "--trainer", trainer)
    run.pid("trainer")
    assert run.out.index("[service] health 405") < run.out.index(f"[trainer] http://127.0.0.1:{port}\n")
    os.kill(run.pid("service"), signal.SIGKILL)
    assert (run.finish(), "service was ended by signal 9" in run.err) == (137, True)
