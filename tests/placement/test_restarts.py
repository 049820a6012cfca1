"""A server that dies under its trainer."""

import os
import signal

import psutil
import pytest

from crosscard.placement.processes import lives
from tests.placement.roles import python
from tests.ports import free_port
from tests.waiting import wait_until

pytestmark = pytest.mark.slow

# Files in the run's folder say what it holds. Like vLLM, it has an engine that outlives it, and exits with 0.
SERVER = """
import http.server, json, os, signal, subprocess, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200 if self.headers["Authorization"] == "Bearer its-own-key" else 401)
        self.end_headers()
        state = next(filter(os.path.exists, ["synced", "connected", "idle"]), None)
        status = {"version": {"run": "a", "number": 7} if state == "synced" else None, "trainer": state == "connected"}
        self.wfile.write(json.dumps({"status": status}).encode())
        self.connection.shutdown(1)
        print("asked", state)
    def log_message(self, *_): pass
if os.path.exists("broken"):
    raise SystemExit(5)
def lose_the_card(*_):
    print("RuntimeError: level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)")
    os._exit(0)
signal.signal(signal.SIGUSR1, lose_the_card)
print("pids", os.getpid(), subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"]).pid)
http.server.HTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
"""
TRAINER = "import os, time\nwhile not os.path.exists('finish'): time.sleep(0.02)"


def job(start, *options, state="synced"):
    server = python(SERVER, "--port", free_port(), "--api-key", "its-own-key")
    run = start("--server", server, "--trainer", python(f"open({state!r}, 'w')\n{TRAINER}"), *options)
    wait_until(lambda: f"[server] asked {state}" in run.out)
    return run


def strike(run, number):
    """Signal the latest server, and return its engine."""
    server, engine = map(int, run.out.rpartition("[server] pids ")[2].split()[:2])
    engine = psutil.Process(engine)
    os.kill(server, number)
    return engine


@pytest.mark.parametrize("state", ["synced", "connected"])
def test_it_is_explained_and_started_again_however_it_dies(start, state):
    run = job(start, "--freeze-timeout", "0", "--log", "run.log", state=state)
    for count, number in enumerate([signal.SIGUSR1, signal.SIGKILL, signal.SIGSTOP], start=2):
        engine = strike(run, number)
        wait_until(lambda count=count: run.err.count("server is healthy") == count)
        assert not lives(engine)
    (run.temporary / "finish").touch()
    assert run.finish() == 0
    for text in run.err, (run.temporary / "run.log").read_text():
        assert text.index("\ndevice-lost: ") < text.index("server ended; starting it again (1 of 3, --restarts)")


def test_the_run_ends_once_the_restarts_are_used(start):
    run = job(start, "--restarts", "1")
    strike(run, signal.SIGKILL)
    wait_until(lambda: run.err.count("server is healthy") == 2)
    strike(run, signal.SIGUSR1)
    assert run.finish() == 1
    assert "server ended, after 1 restart(s) (--restarts)\ndevice-lost: " in run.err


def test_a_restart_that_fails_at_start_up_ends_the_run(start):
    run = job(start)
    (run.temporary / "broken").touch()
    strike(run, signal.SIGKILL)
    assert (run.finish(), run.err.count("starting it again")) == (5, 1)


def test_a_server_that_no_trainer_has_used_is_not_started_again(start):
    run = job(start, state="idle")
    strike(run, signal.SIGKILL)
    assert (run.finish(), "again" in run.err) == (137, False)
