"""A server's key reaches the trainer, and nothing that a person or a log sees."""

import pytest
from typer.testing import CliRunner

from crosscard import UsageError
from crosscard.cli import app
from crosscard.placement.console import LINE_LIMIT
from tests.placement.roles import SERVER, python
from tests.placement.test_plan import planned
from tests.ports import free_port

KEY, OTHER = "s3cret-0ne", "s3cret-tw0"
SPELLINGS = [
    f"vllm serve M --api-key {KEY}",
    f"vllm serve M --api-key={KEY}",
    f"vllm serve M --api_key {KEY} {OTHER} -tp 1",
    f"vllm serve M --api-k {OTHER} --api-key {KEY}",
    f"VLLM_API_KEY={KEY} vllm serve M",
    f"VLLM_API_KEY={OTHER} vllm serve M --api-key {KEY}",
    "vllm serve M --config one.yaml",
    "vllm serve M --config several.yaml",
    f"vllm serve M --config other.yaml --api-key {KEY}",
    f"bash -c 'exec vllm serve M --api-key {KEY}'",
    f"docker run --env=VLLM_API_KEY={KEY} image",
]


@pytest.fixture(autouse=True)
def configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one.yaml").write_text(f"api-key: {KEY}")
    (tmp_path / "other.yaml").write_text(f"api-key: {OTHER}")
    (tmp_path / "several.yaml").write_text(f"api_key: [{KEY}, {OTHER}]")
    (tmp_path / "broken.yaml").write_text(f"api-key: {KEY}: [")


def dry_run(*options, env=None):
    path = {"PATH": "/nowhere"}  # so that no vLLM is asked about itself
    return CliRunner().invoke(app, ["run", "--device", "cpu", "--dry-run", *options], env=path | (env or {}))


@pytest.mark.parametrize("server", SPELLINGS)
def test_the_trainer_gets_the_key_and_no_plan_shows_it(server):
    assert planned(server).roles["trainer"].env["VLLM_API_KEY"] == KEY
    for form in ([], ["--json"]):
        result = dry_run("--server", server, "--trainer", f"train --key {KEY}", *form)
        assert result.exit_code == 0
        assert "VLLM_API_KEY" in result.output
        assert "s3cret" not in result.output


def test_a_key_in_the_environment_is_inherited_and_hidden_too():
    assert "VLLM_API_KEY" not in planned(environ={"VLLM_API_KEY": KEY}).roles["trainer"].env
    assert planned(SPELLINGS[0], environ={"VLLM_API_KEY": OTHER}).roles["trainer"].env["VLLM_API_KEY"] == KEY
    assert "train --key '***'" in dry_run("--trainer", f"train --key {KEY}", env={"VLLM_API_KEY": KEY}).output


def test_the_trainer_keeps_its_own_key_and_gets_one_that_all_servers_take():
    assert planned(SPELLINGS[0], trainer="VLLM_API_KEY=own t").roles["trainer"].env["VLLM_API_KEY"] == "own"
    servers = [f"vllm serve M --api-key {KEY} {OTHER}", f"vllm serve M --api-key {OTHER}", "vllm serve M"]
    assert planned(servers).roles["trainer"].env["VLLM_API_KEY"] == OTHER
    apart = planned([SPELLINGS[0], servers[1]])
    assert "VLLM_API_KEY" not in apart.roles["trainer"].env
    assert "share no key" in apart.notes[-1]


@pytest.mark.parametrize(
    "options",
    [
        ["--server", f"vllm serve M --api-key {KEY} > log"],
        ["--server", f"vllm serve M --api-key '{KEY}"],
        ["--server", f"vllm serve M --api-key -{KEY} && true"],
        ["--server", "vllm serve M \\\n --api-key 's3cret\\with \"marks\"' | tee"],
        ["--server", f"VLLM_API_KEY={KEY}"],
        ["--server", "sglang", "serve", "M", "--admin-api-key", KEY],
        ["--server", "vllm serve M", f"--api-key={KEY}"],
        ["--server", "vllm serve M --config broken.yaml"],
    ],
)
def test_no_error_quotes_a_key(options):
    error = dry_run(*options).exception
    assert isinstance(error, UsageError)
    assert "s3cret" not in str(error)


@pytest.mark.parametrize(
    "command",
    [
        f"HF_TOKEN={KEY} train",
        f"env CROSSCARD_TOKEN={KEY} WANDB_API_KEY=s3cret train",
        f"train --hf-token {KEY} --hub_token=s3cret",
        f"train --db postgres://me:{KEY}@db/x trainer.wandb.api_key=s3cret",
        """train --logger '{"password": "s3cret word"}'""",
        "bash -c 'AWS_SECRET_ACCESS_KEY=s3cret exec train'",
        "train --config hub.yaml --again s3cret",
    ],
)
def test_no_plan_or_error_shows_any_other_secret(command, tmp_path):
    (tmp_path / "hub.yaml").write_text("hub_token: s3cret")
    for form in ([], ["--json"]):
        result = dry_run("--trainer", command, *form)
        assert (result.exit_code, "***" in result.output, "s3cret" in result.output) == (0, True, False)
    assert "s3cret" not in str(dry_run("--trainer", f"{command} > log").exception)
    assert "s3cret" not in dry_run("--trainer", "t", "--layout", command).output


def test_neither_the_console_nor_the_log_shows_a_key(start):
    says = f"import sys; print(sys.argv[1:]); print('.' * {LINE_LIMIT - 4} + sys.argv[-1])\n{SERVER}"
    checks = f"import os; key = os.environ['VLLM_API_KEY']; print(key, key[::-1] == {KEY[::-1]!r})"
    server = python(says, "--port", free_port(), "--api-key", KEY)
    run = start("--server", server, "--trainer", python(checks), "--log", "run.log")
    assert run.finish() == 0
    for text in (run.out + run.err, (run.temporary / "run.log").read_text()):
        assert "'--api-key', '***']" in text
        assert "[trainer] *** True" in text
        assert "[server] ***\n" in text  # the key that lay across the end of a piece
        assert "s3c" not in text
