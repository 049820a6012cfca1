import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crosscard import UsageError
from crosscard.placement.command import Command, parse_command
from crosscard.placement.vllm_command import read_vllm_command


@pytest.mark.parametrize(
    ("text", "argv", "env"),
    [
        ("python train.py lr=1", ["python", "train.py", "lr=1"], {}),
        ("A=1 B='x y' C= python t.py", ["python", "t.py"], {"A": "1", "B": "x y", "C": ""}),
        ("A=1 /usr/bin/env -u B -uC --unset=D E=2 t", ["t"], {"A": "1", "B": None, "C": None, "D": None, "E": "2"}),
        ("env -- t", ["t"], {}),
        ("vllm serve M \\\n  --port 1 \\\r\n  -tp 2\r\n", ["vllm", "serve", "M", "--port", "1", "-tp", "2"], {}),
        ("t 'a\\\nb' ''", ["t", "a\\\nb", ""], {}),
        ("H=~/hf python ~/t.py '~/kept' a~", ["python", "/home/u/t.py", "~/kept", "a~"], {"H": "/home/u/hf"}),
        (
            "t '&&' \">\" $HOME $(id) `id` * #x <eos>",
            ["t", "&&", ">", "$HOME", "$(id)", "`id`", "*", "#x", "<eos>"],
            {},
        ),
        ("python -c 'import a; print(1 > 0);'", ["python", "-c", "import a; print(1 > 0);"], {}),
        ("t pasted\u00a0space 'kept\u00a0space'", ["t", "pasted", "space", "kept\u00a0space"], {}),
    ],
)
def test_commands_as_typed(text, argv, env, monkeypatch):
    monkeypatch.setenv("HOME", "/home/u")
    assert parse_command(text) == Command(tuple(argv), env)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("cd x && python t.py", "'&&', which needs a shell"),
        ("python t.py | tee log", "needs a shell"),
        ("python t.py >log", "needs a shell"),
        ("python t.py 2>&1", "needs a shell"),
        ("source env.sh; python t.py", "needs a shell"),
        ("python 't.py", "no closing quotation"),
        (" ", "names no program"),
        ("A=1", "names no program"),
        ("env -i python t.py", "could undo the placement"),
    ],
)
def test_commands_that_are_refused(text, reason):
    with pytest.raises(UsageError, match=reason):
        parse_command(text)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.text("a '\"\\\n\r;&|<>$~=\u2003"), max_size=4))
def test_quoted_words_come_through_unchanged(words):
    assert parse_command(shlex.join(["t", *words])).argv == ("t", *words)


def vllm(text):
    return read_vllm_command(parse_command(text).argv)


@pytest.mark.parametrize(
    ("text", "program"),
    [
        ("vllm serve M", "vllm"),
        ("/env/bin/vllm serve M", "/env/bin/vllm"),
        ("VAR=1 python3 -m vllm.entrypoints.openai.api_server --model M", "python3"),
        ("python3.12 -u -mvllm.entrypoints.cli.main serve M", "python3.12"),
        ("python /env/bin/vllm serve M", "python"),
        ("uv run --python python3.12 --with vllm vllm serve M", "vllm"),
        ("conda run -n vllm python -m vllm.entrypoints.openai.api_server", "python"),
        ("trl vllm-serve --model M", "trl"),
    ],
)
def test_ways_to_start_vllm(text, program):
    command = vllm(f"{text} -tp 2")
    assert (parse_command(text).argv[command.program], command.workers) == (program, 2)


@pytest.mark.parametrize("text", ["./serve.sh", "python serve.py --engine vllm", "vllm bench serve"])
def test_other_programs_are_not_vllm(text):
    assert vllm(text) is None


@pytest.mark.parametrize(
    ("flags", "workers"),
    [
        ("", 1),
        ("--tensor_parallel_size=4", 4),
        ("--tensor-parallel 2 -pp=2", 4),
        ("-tp 4 --enforce-eager -tp 2", 2),
        ("-tp 2 -dp 4", 8),
        ("-tp 2 -dp 4 --data-parallel-size-local 1", 2),
        ("-dp 4 --data-parallel-rank 3", 1),
        ("-tp 4 --nnodes 2", 2),
    ],
)
def test_workers_on_this_host(flags, workers):
    assert vllm(f"vllm serve M {flags}").workers == workers


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_config_file_counts_and_the_command_wins(tmp_path, encoding):
    text = "# ours\r\nport: 8001\r\ntensor_parallel_size: 2\r\nheadless: false\r\n"
    (tmp_path / "c.yaml").write_text(text + "weight-transfer-config: {backend: ipc}\r\n", encoding)
    command = vllm(f"vllm serve M --config {tmp_path}/c.yaml --port=9001")
    assert (command.flags["port"], command.workers, command.transfer_backend) == ("9001", 2, "ipc")
    assert "headless" not in command.flags


@pytest.mark.parametrize("text", [None, "", "- a list", "a: [", "#" * (2 << 20)], ids=lambda text: repr(text)[:12])
def test_a_bad_config_file_is_named(tmp_path, text):
    if text is not None:
        (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UsageError, match=r"--config .*c\.yaml"):
        vllm(f"vllm serve M --config {tmp_path}/c.yaml")
