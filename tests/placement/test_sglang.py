"""Plans for SGLang, and for `--lora`."""

import pytest

from crosscard import UsageError
from crosscard.placement.names import Layout
from crosscard.placement.server_log import is_routine
from crosscard.placement.sglang_command import SglangInstall
from tests.placement import test_plan
from tests.placement.test_plan import MASK

SERVE = "sglang serve M"
ADMIN = "SGLANG_ADMIN_API_KEY"
CURRENT = SglangInstall("1.0.1", has_route=True, has_plugin=True)


def planned(server=SERVE, *arguments, install=CURRENT, **options):
    return test_plan.planned(server, *arguments, install=install, **options)


@pytest.mark.parametrize("command", [SERVE, "uv run python -m sglang.launch_server --model-path M"])
def test_the_whole_default_plan(command):
    result = planned(command)
    server, trainer = result.roles["server"], result.roles["trainer"]
    assert (server.command, result.notes) == ((*command.split(), "--host", "127.0.0.1"), ())
    assert server.env == {MASK: "1", ADMIN: "a-new-key", "CROSSCARD_ADDRESS": "/tmp/private/sync"}
    assert (trainer.env[ADMIN], trainer.env["CROSSCARD_SERVER_URL"]) == ("a-new-key", "http://127.0.0.1:30000")
    assert server.endpoint.health == "/ready"


@pytest.mark.parametrize("flags", ["--tp 2", "--tp-size=2", "--tensor-parallel-size 2", "--config c.yaml"])
def test_each_worker_gets_a_card(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text("tensor_parallel_size: 2")
    assert planned(f"{SERVE} {flags}").roles["server"].env[MASK] == "1,2"


def test_layout_index_and_the_cpu():
    server = planned(f"{SERVE} --tp 2", "2,3", layout=Layout.INDEX).roles["server"]
    assert (server.command[5:7], MASK in server.env) == (("--base-gpu-id", "2"), False)
    server = planned(SERVE, "2", layout=Layout.INDEX, device="cuda").roles["server"]
    assert ("--base-gpu-id" in server.command, server.env["CUDA_VISIBLE_DEVICES"]) == (False, "2,0,1,3")
    server = planned(device="cpu").roles["server"]
    assert (server.command[-4:-2], server.env["SGLANG_USE_CPU_ENGINE"]) == (("--device", "cpu"), "1")


def test_replicas_share_the_admin_key_that_one_was_given():
    roles = planned([SERVE, f"{SERVE} --admin-api-key mine --api-key theirs"]).roles
    assert roles["trainer"].env["CROSSCARD_SERVER_URL"] == "http://127.0.0.1:30000,http://127.0.0.1:30001"
    assert [role.env.get(ADMIN) for role in roles.values()] == ["mine", None, "mine"]
    assert (roles["trainer"].env["SGLANG_API_KEY"], "VLLM_API_KEY" in roles["trainer"].env) == ("theirs", False)


def test_a_list_of_plugins_gets_ours():
    assert planned(environ={"SGLANG_PLUGINS": "a"}).roles["server"].env["SGLANG_PLUGINS"] == "a,crosscard"
    assert "SGLANG_PLUGINS" not in planned(environ={"SGLANG_PLUGINS": ""}).roles["server"].env


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        ("--base-gpu-id 1", {}, "has --base-gpu-id"),
        ("--gpu-id-step 2", {}, "has --gpu-id-step"),
        ("--device cuda", {}, "this run is on xpu"),
        ("--dp 2", {}, "Repeat --server"),
        ("--pipeline-parallel-size 2", {}, "--pp-size 2"),
        ("--tp 2", {"server_cards": "1"}, "starts 2 workers"),
        ("--tp 2", {"layout": Layout.WORKER_MASK}, "cannot mask SGLang's workers"),
        ("--use-ray", {"layout": Layout.INDEX}, "cannot use Ray"),
        ("", {"trainer": None, "sync": True}, f"Set {ADMIN}"),
        ("", {"install": SglangInstall("0.5.23", False, True)}, "0.5.23, which lacks"),
        ("", {"install": SglangInstall("1.0.1", True, False)}, "lacks crosscard"),
    ],
)
def test_refusals(flags, options, message):
    with pytest.raises(UsageError, match=message):
        planned(f"{SERVE} {flags}", **options)


def test_a_server_that_takes_no_sync_needs_nothing():
    assert planned(f"{SERVE} --dp 2", trainer=None).roles["server"].env == {MASK: "0,1"}


def test_a_syncs_lines_are_routine():
    assert is_routine('[2026-12-29 03:02:05] INFO:     127.0.0.1:47424 - "POST /plugin_weight_update HTTP/1.1" 200 OK')
    assert is_routine("[2026-12-29 03:02:05 PID10457] Cache flushed successfully!")
    assert not is_routine('[2026-12-29 03:02:05] INFO:     127.0.0.1:47426 - "POST /generate HTTP/1.1" 200 OK')


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("", " --enable-lora --max-lora-rank 64"),
        ("--max_lora_rank=8", " --enable-lora"),
        ("--enable-lora", " --max-lora-rank 64"),
        ("--config c.yaml", ""),
    ],
)
def test_lora_sets_vllm_up_and_keeps_what_was_given(flags, wanted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text("enable_lora: true\nmax-lora-rank: 128")
    server = f"vllm serve M {flags}".strip()
    assert test_plan.added(server, lora=True, trainer=None) == test_plan.added(server) + wanted


def test_lora_elsewhere():
    result = planned(lora=True)
    assert result.roles == planned().roles
    assert "merged" in result.notes[0]
    with pytest.raises(UsageError, match="--no-enable-lora"):
        test_plan.planned("vllm serve M --no-enable-lora", lora=True)
    with pytest.raises(UsageError, match="no --server"):
        test_plan.planned([], lora=True)


@pytest.mark.parametrize(
    ("flags", "options", "shared"),
    [
        ("", {"visible": "0", "share_cards": True}, True),
        ("--mem-frac 0.5", {"visible": "0", "share_cards": True}, False),
        ("", {}, False),
        ("", {"device": "cpu"}, True),
        ("--max-total-tokens 4096", {"device": "cpu"}, False),
    ],
)
def test_beside_a_trainer_it_gets_a_share_of_the_memory(flags, options, shared):
    command = planned(f"{SERVE} {flags}", **options).roles["server"].command
    assert (command[-2:] == ("--mem-fraction-static", "0.3")) == shared
