import json
import os
import shlex
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from typer.testing import CliRunner

from crosscard.cards import Card, Inventory
from crosscard.cli import app
from crosscard.placement.host import inspect_host
from crosscard.placement.names import Device
from crosscard.placement.request import read_request
from crosscard.placement.vllm_install import VllmInstall, find_vllm


def test_json_has_the_documented_shape_and_nothing_starts(start):
    run = start("--server", "vllm serve M", "--trainer", "env -u A B=1 touch started", "--dry-run", "--json")
    assert run.finish() == 0
    plan = json.loads(run.out)
    assert (plan.keys(), plan["layout"], plan["transport"]) == ({"layout", "transport", "roles"}, "mask", "shm")
    trainer = plan["roles"]["trainer"]
    assert trainer == {"cards": [0], "command": ["touch", "started"], "env": trainer["env"] | {"A": None, "B": "1"}}
    assert not (run.temporary / "started").exists()


def test_roles_share_a_card_only_when_asked():
    roles = ["--server", "./serve.sh", "--server-cards", "0", "--trainer", "true", "--trainer-cards", "0"]
    command = ["run", "--device", "cpu", *roles, "--dry-run", "--json"]
    assert "--share-cards" in str(CliRunner().invoke(app, command).exception)
    plan = json.loads(CliRunner().invoke(app, [*command, "--share-cards"]).stdout)
    assert [role["cards"] for role in plan["roles"].values()] == [[0], [0]]


def test_the_text_plan_runs_in_a_shell_as_it_would_under_crosscard(start):
    run = start("--trainer", "env -u HOME A='x; y' sh -c 'echo \"$A $HOME\"'", "--dry-run")
    assert run.finish() == 0
    assert subprocess.check_output(["sh", "-c", run.out], text=True) == "x; y \n"


@pytest.mark.parametrize(
    ("device", "environ", "entries"),
    [
        (Device.XPU, {}, ["0", "1", "2"]),
        (Device.XPU, {"ZE_AFFINITY_MASK": "5,3"}, ["3", "5"]),
        (Device.XPU, {"ZE_AFFINITY_MASK": "3,5,6", "ONEAPI_DEVICE_SELECTOR": "level_zero:1,2"}, ["5", "6"]),
        (Device.CUDA, {}, ["0", "1"]),
        (Device.CUDA, {"CUDA_VISIBLE_DEVICES": "5, GPU-ab"}, ["5", "GPU-ab"]),
        (Device.CUDA, {"CUDA_VISIBLE_DEVICES": ""}, []),
    ],
)
def test_a_host_without_cards_is_planned_within_its_mask(device, environ, entries, monkeypatch):
    monkeypatch.setattr("crosscard.cards.inventory.take_inventory", lambda device, env: Inventory(device, ()))
    request = read_request("python t.py", None, ["./serve.sh"])
    assumed = inspect_host(request, device, environ, dry_run=True).inventory
    assert [card.mask_entry for card in assumed.visible[:3]] == entries
    assert inspect_host(request, device, environ, dry_run=False).inventory.cards == ()


@pytest.fixture(scope="module")
def old_environment(tmp_path_factory):
    """Another environment, laid out as one with vLLM 0.14 and no crosscard is."""
    folder = tmp_path_factory.mktemp("old")
    venv.create(folder, symlinks=True)
    [site] = folder.glob("lib/python*/site-packages")
    for path, text in {
        site / "vllm/__init__.py": "raise SystemExit('imported')",
        site / "vllm-0.14.0.dist-info/METADATA": "Name: vllm\nVersion: 0.14.0+xpu\n",
        folder / "bin/vllm": f"#!{folder}/bin/python\n",
        folder / "bin/trl": "#!/bin/sh\n",
        folder / "runner/uv": f'#!/bin/sh\nshift; PATH={folder}/bin exec "$@"\n',
    }.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
    return folder


@pytest.mark.parametrize(
    ("command", "use_runner", "found"),
    [
        ("{}/bin/vllm serve M", False, True),
        ("PATH={}/bin vllm serve M", False, True),
        ("nice {}/bin/python -m vllm.entrypoints.openai.api_server", False, True),
        ("{}/bin/trl vllm-serve", False, True),
        ("{}/runner/uv run vllm serve M", True, True),
        ("{}/runner/uv run vllm serve M", False, False),
        ("docker run image {}/bin/vllm serve M", True, False),
        ("{}/missing/vllm serve M", True, False),
        (f"PYTHONHOME=/missing {shlex.quote(sys.executable)} -m vllm.entrypoints.cli.main serve", True, False),
    ],
)
def test_the_servers_own_vllm_is_found(old_environment, command, use_runner, found):
    [role] = read_request(servers=[command.format(old_environment)]).servers
    install = find_vllm(role.command.argv, role.vllm.program, {"PATH": os.defpath} | role.command.env, use_runner)
    assert install == (VllmInstall("0.14.0+xpu", has_transfer_api=False, has_plugin=False) if found else None)


@pytest.mark.parametrize(
    ("annotation", "takes_ours"),
    [
        ('Literal["nccl", "ipc"]', False),
        ("str", True),
        ('(\n        Literal["nccl", "ipc"]\n        | str\n    )', True),
    ],
)
def test_the_backend_is_chosen_by_what_vllms_config_accepts(old_environment, tmp_path, annotation, takes_ours):
    for folder in ("config", "distributed/weight_transfer"):
        (tmp_path / "vllm" / folder).mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").touch()
    source = f'class WeightTransferConfig:\n    name: str\n    backend: {annotation} = "nccl"\n'
    (tmp_path / "vllm/config/weight_transfer.py").write_text(source)
    install = find_vllm([f"{old_environment}/bin/vllm"], 0, {"PYTHONPATH": str(tmp_path)}, use_runner=False)
    assert install.has_transfer_api == takes_ours


def test_a_plan_names_a_card_by_both_of_its_numbers(monkeypatch):
    cards = (Card(0, "A770", "a", index=1, mask_entry="0"), Card(1, "B580", "b", index=0, mask_entry="1"))
    monkeypatch.setattr("crosscard.cards.inventory.take_inventory", lambda device, env: Inventory(device, cards))
    result = CliRunner().invoke(app, ["run", "--trainer", "t", "--trainer-cards", "1", "--device", "xpu", "--dry-run"])
    assert result.stdout.startswith("# trainer, on card(s) 0 (xpu:1, A770)\n")


@pytest.mark.parametrize(("flags", "told"), [([], True), (["--device", "cpu"], False)])
def test_with_no_card_vllms_user_is_told_of_device_cpu(flags, told, monkeypatch):
    monkeypatch.setattr("crosscard.cards.inventory_for", lambda device, env: None)
    result = CliRunner().invoke(app, ["run", "--server", "vllm serve M", *flags, "--dry-run"], catch_exceptions=False)
    assert ("add --device cpu" in result.output) == told


def manual_commands():
    page = (Path(__file__).parents[2] / "docs/placement.md").read_text().replace("\\\n", "")
    return [shlex.split(line)[1:] for line in page.splitlines() if line.startswith("crosscard run ")]


@pytest.mark.parametrize("arguments", manual_commands(), ids=lambda arguments: " ".join(arguments)[:40])
def test_the_manuals_commands_give_a_plan(arguments, monkeypatch):
    monkeypatch.setattr("crosscard.cards.inventory.take_inventory", lambda device, env: Inventory(device, ()))
    result = CliRunner().invoke(app, [*arguments, "--device", "xpu", "--dry-run"], catch_exceptions=False)
    assert result.exit_code == 0
    assert result.stdout.count(", on card(s) ") == sum(map(arguments.count, ("--server", "--service", "--trainer")))
