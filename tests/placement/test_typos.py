"""Slips in a command line are named before anything starts."""

import shlex
import sys

import pytest
from typer.testing import CliRunner

from crosscard import UsageError
from crosscard.cli import app
from crosscard.placement.programs import require_program


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    (tmp_path / "bin").mkdir()
    for name in ("python", "torchrun", "accelerate", "uv", "conda", "bash", "timeout", "docker", "trl", "tool.py"):
        (tmp_path / "bin" / name).touch(0o755)
    return lambda command: require_program("trainer", shlex.split(command), {"PATH": str(tmp_path / "bin")})


@pytest.mark.parametrize(
    "command",
    [
        "python {}.py --out new.py",
        "python -u -X faulthandler ./{}.py",
        "torchrun --standalone --nproc-per-node 2 {}.py",
        "python -m torch.distributed.run --nproc_per_node=2 {}.py",
        "accelerate launch --config_file fsdp.yaml {}.py",
        "timeout 2h uv run --frozen {}.py",
        "conda run -n rl python {}.py",
        "bash {}.py",
    ],
)
def test_a_missing_script(check, command):
    check(command.format("train"))
    with pytest.raises(UsageError, match=r"there is no '(\./)?trian.py'"):
        check(command.format("trian"))


@pytest.mark.parametrize(
    "command",
    [
        "docker run image python inside.py",
        "timeout 9 docker run image python inside.py",
        "uv run --directory=elsewhere there.py",
        "uv run https://example.org/remote.py",
        "uv run tool.py",
        "uv run trl grpo --out new.py",
        "python -c pass new.py",
        "torchrun -m package --out new.py",
        "bash -c 'cd elsewhere; python there.py'",
    ],
)
def test_what_may_not_be_a_script_here_is_let_through(check, command):
    check(command)


def test_a_missing_module(check):
    check(f"{sys.executable} -m train")
    with pytest.raises(UsageError, match="finds no module 'trian'"):
        check(f"{sys.executable} -m trian.main")


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("--server vllm serve M --port 8001 --trainer t", "--server 'vllm serve M --port 8001'"),
        ("--server=vllm serve M", "--server 'vllm serve M'"),
        ("--server 'vllm serve M' -tp 2 --dry-run", "--server 'vllm serve M -tp 2'"),
        ("--trainer python -u train.py --server-cards=1", "--trainer 'python -u train.py'"),
    ],
)
def test_an_unquoted_command_is_shown_with_its_quotes(typed, advice):
    error = CliRunner().invoke(app, ["run", *shlex.split(typed)]).exception
    assert isinstance(error, UsageError)
    assert str(error).endswith(f"Quote it: {advice} (finding: bad-usage)")


def test_a_misspelt_option_is_not_taken_for_part_of_a_command():
    assert "No such option" in CliRunner().invoke(app, ["run", "--trainer", "python t.py", "--dryrun"]).output
