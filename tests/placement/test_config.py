"""`run --config` gives the plan that the same flags give."""

import json

import pytest

from tests.commands import crosscard

FLAGS = [
    "--server",
    "vllm serve M --port 8100",
    "--server",
    "vllm serve M",
    "--server-cards",
    "2,3",
    "--server-cards=1",
]
FLAGS += ["--trainer", "python t.py --name 'é: 1'", "--trainer-cards", "0", "--lora", "--transport", "gloo"]
FILE = """\
# A run
server:
  - vllm serve M \\
    --port 8100
  - vllm serve M
server-cards: [[2, 3], 1]
trainer: >-
  python t.py
  --name 'é: 1'
trainer_cards: 0
lora: yes
quiet: false
log:
transport: gloo
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "/nowhere")  # so that no vLLM is asked about itself
    monkeypatch.setenv("CROSSCARD_ADDRESS", "/run/sync")


def plan(*options):
    return crosscard("run", "--device", "cuda", "--dry-run", "--json", *options)


def from_file(text, *options, encoding="utf-8", newline="\n"):
    with open("run.yaml", "w", encoding=encoding, newline=newline) as file:
        file.write(text)
    return plan("--config", "run.yaml", *options)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_it_reads_the_same_however_it_was_saved(encoding, newline):
    ended = from_file(FILE, encoding=encoding, newline=newline)
    assert (ended.status, ended) == (0, plan(*FLAGS))


def test_a_flag_overrides_its_key_and_a_key_its_variable(monkeypatch):
    monkeypatch.setenv("CROSSCARD_TRANSPORT", "shm")
    planned = json.loads(from_file(FILE, "--trainer", "other", "--server-cards", "1", "--server-cards", "2").out)
    assert planned["roles"]["trainer"]["command"] == ["other"]
    assert ([role["cards"] for role in planned["roles"].values()], planned["transport"]) == ([[1], [2], [0]], "gloo")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer: t\n\nsever_cards: 1", "line 3: 'sever_cards' is not an option. The nearest is 'server-cards'."),
        ("server: a\nserver: b", "line 2: server is also on line 1, and would replace that. Give one list."),
        ("trainer-cards: 0\ntrainer_cards: 1", "line 2: trainer-cards is also on line 1"),
        ("trainer: [a, b]", "line 1: trainer takes one value"),
        ("trainer: t\nlayout: masks", "line 2: layout is 'masks'. "),
        ("trainer: t\nlora: perhaps", "line 2: lora is 'perhaps'. "),
        ("trainer: t\nstop-timeout: 1:30", "line 2: stop-timeout is '1:30'. "),
        ("server:\n\t- a", "line 2: this is not valid YAML"),
        ("server:\n  - s --hf-token s3cret --x '{a: b}'", "line 2: server takes one value"),
        ("trainer: HF_TOKEN=s3cret t --x {a: b}", "line 1: this is not valid YAML"),
        ("trainer: HF_TOKEN=s3cret t > log", "needs a shell"),
        ("lora: no\ntrainer:\N{NO-BREAK SPACE}t\nquiet: no", "holds no-break spaces"),
        ("--trainer t", "line 1: expected options"),
        ("trainer: \0", "is not text"),
        ("", "Nothing to run"),
    ],
)
def test_a_mistake_is_named_with_its_line(text, message):
    status, _, error = from_file(text)
    assert (status, message in error, "s3cret" in error) == (2, True, False), error


def test_a_missing_file_is_named():
    assert "Cannot read --config gone.yaml: No such file" in plan("--config", "gone.yaml").err
