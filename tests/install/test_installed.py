import json
import shutil
import zipfile

import pytest

from tests.install.environments import ROOT, run
from tests.level_zero.hosts import HEALTHY_PAIR, Host

pytestmark = pytest.mark.slow


@pytest.fixture
def git_url(tmp_path):
    """A repository of the working tree, so that uncommitted changes are tested too."""
    repository = tmp_path / "repository"
    shutil.copytree(ROOT / "src", repository / "src")
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, repository)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        run(*git, *command, cwd=repository)
    return f"git+{repository.as_uri()}"


def test_wheel_is_pure_and_holds_the_whole_package(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    files = (path for path in (ROOT / "src").rglob("*") if path.is_file() and path.suffix != ".pyc")
    assert {name for name in names if ".dist-info/" not in name} == {str(p.relative_to(ROOT / "src")) for p in files}
    assert "crosscard/py.typed" in names
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git_url", marks=pytest.mark.wide)])
def test_demo_and_doctor_run_outside_the_checkout(source, request, environment, tiny_model):
    environment.borrow_packages()
    environment.install(request.getfixturevalue(source))
    assert environment.locate("crosscard").is_relative_to(environment.site)
    assert "after each of 2 syncs" in environment.crosscard("demo", "--model", tiny_model, "--steps", "1")
    probes = json.loads(environment.crosscard("doctor", "--json", env=Host(()).env()))["probes"]
    assert ("sync", "pass") in [(probe["name"], probe["status"]) for probe in probes]


def test_diagnosis_needs_only_the_declared_dependencies(environment, wheel):
    environment.install(wheel)
    assert environment.locate("torch") is None
    host = HEALTHY_PAIR.env()
    assert environment.crosscard("devices", env=host).count("B580") == 2
    probes = json.loads(environment.crosscard("doctor", "--json", env=host))["probes"]
    assert {probe["status"] for probe in probes if probe["layer"] == "level-zero"} == {"pass"}
    findings = json.loads(environment.crosscard("explain", "--json", ROOT / "tests/explain/logs/false-oom.log"))
    assert findings["findings"][0]["id"] == "false-oom"
