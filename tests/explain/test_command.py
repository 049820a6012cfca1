import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys
import zlib

import pytest
import zstandard

from crosscard.errors import UsageError
from crosscard.explain import explain_lines, source
from tests.explain.lines import MASK, NO_XPU, STEP, oom


def explain(*arguments, log=b""):
    command = [sys.executable, "-m", "crosscard", "explain", *map(str, arguments)]
    return subprocess.run(command, input=log, capture_output=True, timeout=60)


def test_json_from_standard_input():
    result = explain("-", "--json", log=oom("2.00 MiB").encode())
    assert result.returncode == 0
    (found,) = json.loads(result.stdout)["findings"]
    assert list(found) == ["id", "cause", "remedy", "evidence"]
    assert (found["id"], found["evidence"]) == ("false-oom", [oom("2.00 MiB").strip()])


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_log_text_stays_text(flags):
    log = "\x1b]0;title\x07 \x9b2J \u202e [bold]x[/nope] :smile: " + NO_XPU
    output = explain("-", *flags, log=log.encode()).stdout.decode()
    assert "[bold]x[/nope] :smile:" in output
    assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.parametrize("error", [NO_XPU, "ValueError: bad"])
def test_a_secret_in_the_log_is_not_quoted(flags, error):
    output = explain(*flags, log=f'{error.strip()} {{"api_key": "s3cr3t-of-the-user"}}'.encode()).stdout
    assert b"api_key" in output
    assert b"s3cr3t" not in output


def test_says_when_nothing_is_known():
    assert explain("-", log=b"all well\n").stdout.startswith(b"No known failure")


def test_says_when_the_log_is_empty():
    result = explain("-", "--json")
    assert json.loads(result.stdout) == {"findings": []}
    assert b"empty" in result.stderr


def test_evidence_in_an_ascii_terminal(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert b"caf\\xe9 RuntimeError" in explain("-", log=f"café {NO_XPU}".encode()).stdout


def test_missing_file_is_named(tmp_path):
    result = explain(tmp_path / "gone.log")
    assert result.returncode == 2
    assert b"gone.log: No such file" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings(tmp_path, encoding):
    (tmp_path / "log").write_text("café\n" + oom("24.00 GiB"), encoding=encoding, newline="\r\n")
    (found,) = explain_lines(source.read_log(str(tmp_path / "log")))
    assert (found.id, found.evidence) == ("true-oom", (oom("24.00 GiB").strip(),))


@pytest.mark.parametrize("pack", [gzip, bz2, lzma, zlib, zstandard])
def test_compressed_log_is_refused(tmp_path, pack):
    (tmp_path / "log").write_bytes(pack.compress((MASK + oom("2.00 MiB")).encode()))
    with pytest.raises(UsageError, match=r"not UTF-8 text.*zcat FILE"):
        list(source.read_log(str(tmp_path / "log")))


def test_several_files_name_their_evidence(tmp_path):
    for name, text in {"a": MASK, "b": oom("24.00 GiB"), "c": STEP}.items():
        (tmp_path / name).write_text(text)
    (found,) = json.loads(explain(tmp_path / "a", "--json", tmp_path / "b", tmp_path / "c").stdout)["findings"]
    assert (found["id"], found["evidence"]) == ("true-oom", [f"{tmp_path}/b: {oom('24.00 GiB').strip()}"])


def test_an_unknown_error_is_quoted_with_its_layer():
    error = "RuntimeError: oneCCL: \x9b2J\x07 failed to start worker # 0"
    result = json.loads(explain("--json", log=error.encode()).stdout)
    assert result["findings"] == []
    assert (result["unexplained"]["layer"], result["unexplained"]["error"]) == ("oneCCL", error)
    text = explain(log=error.encode()).stdout.decode()
    assert all(part in text for part in ("Layer: oneCCL", "failed to start worker", "CCL_LOG_LEVEL"))
    assert text.replace("\n", "").isprintable()


def test_a_terminal_is_not_waited_for():
    leader, follower = os.openpty()
    with open(leader), open(follower) as terminal:
        command = [sys.executable, "-m", "crosscard", "explain"]
        result = subprocess.run(command, stdin=terminal, capture_output=True, timeout=60)
    assert result.returncode == 2
    assert b"No log was given" in result.stderr


def test_file_past_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "log", "wb") as file:
        file.truncate(source.MAX_LOG_BYTES + 1)
    with pytest.raises(UsageError, match="limit of 4 GiB"):
        next(source.read_log(str(tmp_path / "log")))


def test_endless_stream_is_refused(monkeypatch):
    monkeypatch.setattr(source, "MAX_LOG_BYTES", 1 << 20)
    with pytest.raises(UsageError, match="limit"):
        list(source.read_log("/dev/zero"))
