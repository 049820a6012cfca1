"""Plans every `crosscard run` line of the README and the guides, for a host with two Intel cards."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from crosscard.placement.intel_builds import NEEDS
from tests.level_zero.hosts import HEALTHY_PAIR, crosscard

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "examples" / "docker"


def plan(line, **variables):
    result = crosscard(*shlex.split(line)[1:], "--dry-run", "--json", env=HEALTHY_PAIR.env(**variables), cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def plan_service(file, name):
    service = yaml.safe_load((DOCKER / file).read_text())["services"][name]
    return plan(service["command"], **service.get("environment", {})), service


@pytest.mark.parametrize("page", ["../README.md", "docker.md", "grpo-on-arc.md", "lora.md", "servers.md", "trl.md"])
def test_run_lines_put_the_roles_on_different_cards(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL))
    lines = re.findall(r"crosscard run .*", blocks.replace("\\\n", " "))
    assert lines
    for line in lines:
        planned = plan(line)
        assert {name: role["cards"] for name, role in planned["roles"].items()} == {"trainer": [0], "server": [1]}
        assert (planned["layout"], planned["transport"]) == (("index", "xccl") if "xccl" in line else ("mask", "shm"))


def test_the_docker_page_names_every_switch_that_run_sets():
    named = set(re.findall(r"`(\w+)(?:=1)?`", (ROOT / "docs/docker.md").read_text()))
    assert {each.removeprefix("DISABLE_ESIMD_") for need in NEEDS.values() for each in need.switches} <= named


def test_one_container_runs_both_roles():
    planned, _ = plan_service("compose.yaml", "grpo")
    assert set(planned["roles"]) == {"trainer", "server"}


def test_two_containers_meet():
    planned, service = plan_service("compose.two.yaml", "server")
    server = planned["roles"]["server"]
    trainer = plan_service("compose.two.yaml", "trainer")[0]["roles"]["trainer"]
    assert (trainer["env"]["ZE_AFFINITY_MASK"], server["env"]["ZE_AFFINITY_MASK"]) == ("0", "1")
    assert trainer["env"]["CROSSCARD_ADDRESS"] == server["env"]["CROSSCARD_ADDRESS"]
    assert f"sync:{Path(server['env']['CROSSCARD_ADDRESS']).parent}" in service["volumes"]
    assert "--weight-transfer-config" in server["command"]
    assert trainer["env"]["CROSSCARD_SERVER_URL"] in service["healthcheck"]["test"][-1]


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
@pytest.mark.parametrize("file", ["compose.yaml", "compose.two.yaml"])
def test_compose_accepts(file):
    subprocess.run(["docker-compose", "-f", DOCKER / file, "config", "--quiet"], check=True, timeout=60)


def test_dockerfile_copies_what_exists():
    lines = re.findall(r"^COPY (.*) \S+$", (DOCKER / "Dockerfile").read_text(), re.MULTILINE)
    sources = " ".join(lines).split()
    assert "examples/grpo.py" in sources
    assert [source for source in sources if not (ROOT / source).exists()] == []
