"""What a person watching `crosscard run` sees, and what the log keeps."""

import fcntl
import os
import subprocess
import sys
import time

import pytest

from tests.placement.roles import SERVER, python
from tests.ports import free_port

pytestmark = pytest.mark.slow

# As vLLM 0.21 and 0.31 print them.
ROUTINE = [
    '(APIServer pid=71) INFO:     127.0.0.1:40112 - "GET /is_paused HTTP/1.1" 200 OK',
    '(APIServer pid=71) INFO:     127.0.0.1:40118 - "POST /sleep?level=0&mode=wait HTTP/1.1" 200 OK',
    "(APIServer pid=71) INFO 12-27 12:31:02 [api_router.py:39] Resetting prefix cache...",
    "(EngineCore pid=95) INFO 12-27 12:31:02 [block_pool.py:864] Successfully reset prefix cache",
    "(EngineCore pid=95) WARNING 12-27 12:31:02 [sched.py:1] reset_connector called but no KV connector is configured.",
    "(APIServer pid=71) INFO 12-27 12:31:02 [api_router.py:42] wake up the engine with tags: ['scheduling']",
]
NOTABLE = [
    '(APIServer pid=71) INFO:     127.0.0.1:40120 - "POST /collective_rpc HTTP/1.1" 500 Internal Server Error',
    '(APIServer pid=71) INFO:     127.0.0.1:40122 - "POST /v1/completions HTTP/1.1" 200 OK',
    "(EngineCore pid=95) WARNING 12-27 12:31:03 [block_pool.py:843] Failed to reset prefix cache because some blocks",
]


def job(start, *options, server=SERVER, trainer="print('step 1')"):
    server = f"print(*{ROUTINE + NOTABLE!r}, sep='\\n')\n{server}"
    return start("--server", python(server, "--port", free_port()), "--trainer", python(trainer), *options)


def test_control_requests_that_succeed_are_in_the_log_alone(start):
    run = job(start, "--log", "run.log")
    assert run.finish() == 0
    assert [line for line in ROUTINE + NOTABLE if f"[server] {line}\n" in run.out] == NOTABLE
    log = (run.temporary / "run.log").read_text()
    assert all(f"[server] {line}\n" in log for line in ROUTINE + NOTABLE)


def test_quiet_shows_the_trainer_and_names_the_file_with_the_rest(start):
    run = job(start, "--quiet")
    assert (run.finish(), run.out) == (0, "[trainer] step 1\n")
    [log] = run.temporary.glob("*.log")
    assert f"the full log is in {log}\n" in run.err
    assert all(line in log.read_text() for line in (*NOTABLE, "[trainer] step 1", "crosscard: trainer finished"))


def test_a_log_that_cannot_be_written_loses_nothing(start):
    run = job(start, "--quiet", "--log", "/dev/full")
    assert run.finish() == 0
    assert NOTABLE[0] in run.out
    assert run.err.count("cannot write to /dev/full (No space left on device)") == 1
    refused = job(start, "--log", "no/such/folder")
    assert (refused.finish(), refused.out) == (2, "")


@pytest.mark.parametrize("options", [(), ("--quiet",)], ids=["plain", "quiet"])
def test_a_failed_server_shows_its_last_lines_and_the_cause_above_them(start, options):
    server = "print('ValueError: no room'); print(*range(300), sep='\\n'); raise SystemExit(3)"
    run = job(start, *options, server=server)
    assert run.finish() == 3
    assert "the last lines of server:\n  | ValueError: no room\n  | ...\n  | 285\n" in run.err
    output, _, explanation = run.err.partition("No known failure")
    assert output.endswith("  | 299\ncrosscard: server failed with status 3\n")
    assert "  | ValueError: no room\n  Next: " in explanation


@pytest.mark.parametrize(("last", "status"), [("vllm.v1.engine.exceptions.EngineDeadError: See above", 1), ("bye", 0)])
def test_a_lone_server_whose_engine_died_has_failed_whatever_its_status(start, last, status):
    run = start("--server", python(f"print({last!r})"), "--quiet")
    assert (run.finish(), f"  | {last}\n" in run.err) == (status, bool(status))


def test_a_server_that_breaks_the_trainer_before_it_exits_is_shown_too(start):
    server = SERVER.replace("Handler.asked > 2", "Handler.asked == 1")
    run = job(start, "--quiet", server=server, trainer="raise SystemExit(1)")
    assert run.finish() == 1
    assert run.err.endswith("  | health 503\ncrosscard: trainer failed with status 1\n")


def test_a_slow_reader_of_a_non_blocking_pipe_gets_everything():
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 16384)
    os.set_blocking(writing, False)
    trainer = (
        "for n in range(1200): print(n, 'x' * 80)\nraise SystemExit('RuntimeError: No XPU devices are available.')"
    )
    command = [sys.executable, "-m", "crosscard", "run", "--device", "cpu", "--trainer", python(trainer)]
    output = b""
    with subprocess.Popen(command, stdout=writing, stderr=writing), open(reading, "rb", buffering=0) as pipe:
        os.close(writing)
        while piece := pipe.read(4096):
            output += piece
            time.sleep(0.01)
    assert [line for line in output.decode().splitlines() if "xxx" in line] == [
        f"[trainer] {n} {'x' * 80}" for n in range(1200)
    ]
    assert b"trainer failed with status 1\nno-device:" in output
