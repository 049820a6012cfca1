import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from crosscard.placement.processes import lives, send
from tests.placement.roles import SERVER, TRAINER, python
from tests.ports import free_port
from tests.waiting import wait_until

pytestmark = pytest.mark.slow


def job(start, *options, trainer=TRAINER, port=None):
    return start("--server", python(SERVER, "--port", port or free_port()), "--trainer", python(trainer), *options)


def test_the_trainer_starts_once_the_server_is_healthy_and_ends_the_run(start):
    trainer = """
import os, urllib.request
print(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(os.environ["CROSSCARD_SERVER_URL"]).status)
print(oct(os.stat(os.path.dirname(os.environ["CROSSCARD_ADDRESS"])).st_mode))
"""
    run = job(start, trainer=trainer)
    assert run.finish() == 0
    assert "[trainer] 200\n[trainer] 0o40700\n" in run.out
    assert run.out.index("[server] health 200") < run.out.index("[trainer]")


def test_a_failed_role_gives_its_status_and_is_explained(start):
    run = job(start, trainer="print('RuntimeError: No XPU devices are available.'); raise SystemExit(7)")
    assert run.finish() == 7
    assert "trainer failed with status 7\nno-device:" in run.err
    assert run.err.count("failed with status") == 1


def test_a_failure_with_no_finding_gives_its_layer_and_next_probe(start):
    run = start("--trainer", python("print('RuntimeError: oneCCL: failed to start worker'); raise SystemExit(7)"))
    assert run.finish() == 7
    assert "  Layer: oneCCL\n  | RuntimeError: oneCCL: failed to start worker\n  Next: " in run.err


@pytest.mark.parametrize(
    ("server", "status", "message"),
    [
        ("raise SystemExit(5)", 5, "server failed with status 5"),
        ("pass", 1, "server ended before the trainer could start"),
        ("import time; time.sleep(600)", 124, "server was not healthy"),
    ],
)
def test_the_trainer_never_starts_without_its_server(start, server, status, message):
    timeout = "0.3" if status == 124 else "30"
    run = start("--server", python(server, "--port", free_port()), "--trainer", "echo hi", "--startup-timeout", timeout)
    assert (run.finish(), run.out) == (status, "")
    assert message in run.err


def test_a_server_that_quits_under_the_trainer_fails_the_run(start):
    run = start("--server", "true", "--trainer", "sleep 600")
    assert run.finish() == 1
    assert "server ended while the trainer was running" in run.err


def test_a_trainer_may_finish_just_after_its_server(start):
    assert start("--server", "true", "--trainer", "sleep 0.3", "--stop-timeout", "30").finish() == 0


@pytest.mark.parametrize("role", ["server", "trainer"])
@pytest.mark.parametrize(("fault", "status"), [(signal.SIGKILL, 137), (signal.SIGSTOP, 124)], ids=["kill", "freeze"])
def test_a_killed_or_frozen_role_ends_the_run(start, role, fault, status):
    run = job(start, "--freeze-timeout", "0")
    run.pid("trainer")
    os.kill(run.pid(role), fault)
    assert run.finish() == status
    assert role in run.err.splitlines()[-1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_launcher_stops_the_tree(start, number):
    run = job(start, *(["--stop-timeout", "2"] if number == signal.SIGINT else []))
    run.pid("trainer")
    os.killpg(run.launcher.pid, number)
    assert run.finish() == 128 + number
    assert ("[trainer] saved a checkpoint" in run.out) == (number == signal.SIGINT)


def test_a_second_ctrl_c_does_not_wait(start):
    run = job(start, "--stop-timeout", "600")
    run.pid("trainer")
    wait_until(lambda: run.launcher.send_signal(signal.SIGINT) or run.launcher.poll())
    assert run.leftovers() == []


def test_a_killed_launcher_leaves_nothing_to_block_the_next_run(start):
    port = free_port()
    run = job(start, port=port)
    run.pid("trainer")
    os.killpg(run.launcher.pid, signal.SIGKILL)
    wait_until(lambda: not run.leftovers())
    assert job(start, trainer="pass", port=port).finish() == 0


def test_a_frozen_launcher_holds_up_neither_the_job_nor_the_next_run(start):
    port = free_port()
    run = job(start, port=port)
    trainer = run.pid("trainer")
    run.launcher.send_signal(signal.SIGSTOP)
    os.kill(trainer, signal.SIGKILL)
    wait_until(lambda: run.leftovers() == [psutil.Process(run.launcher.pid)])
    assert job(start, trainer="pass", port=port).finish() == 0
    run.launcher.send_signal(signal.SIGCONT)
    assert run.finish() == 137


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])
def test_a_killed_or_frozen_supervisor_leaves_nothing(start, fault):
    run = job(start, "--freeze-timeout", "0")
    psutil.Process(run.pid("trainer")).parent().send_signal(fault)
    assert run.finish() == 1


def test_killing_both_the_launcher_and_the_supervisor_leaves_nothing(start):
    # Like vLLM's engine, this child shows no environment. It also ignores SIGTERM, as the trainer's daemon does.
    child = ["/bin/sh", "-c", "trap '' TERM; exec sleep 600"]
    run = job(start, trainer=f"import subprocess; print('engine', subprocess.Popen({child}, env={{}}).pid){TRAINER}")
    both = [psutil.Process(run.launcher.pid), psutil.Process(run.pid("trainer")).parent()]
    engine = psutil.Process(int(run.out.partition("engine ")[2].split()[0]))
    try:
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in both:
                process.send_signal(number)
        wait_until(lambda: not run.leftovers())
        assert not lives(engine)
    finally:
        send([engine], signal.SIGKILL)


SAVING = """
import os, time
try:
    print("pid", os.getpid())
    time.sleep(600)
except KeyboardInterrupt:
    while not os.path.exists("finish"):
        time.sleep(0.05)
    print("saved")
"""


def test_ctrl_c_waits_for_a_save_behind_a_wrapper_and_says_so(start):
    wrapper = f"import os, shlex; os.spawnv(os.P_WAIT, {sys.executable!r}, shlex.split({python(SAVING)!r}))"
    run = start("--trainer", python(wrapper), stop=())
    run.pid("trainer")
    run.launcher.send_signal(signal.SIGINT)
    wait_until(lambda: "waiting up to 300 s (--stop-timeout) for trainer to end; Ctrl-C again" in run.err)
    (run.temporary / "finish").touch()
    assert (run.finish(), run.out.splitlines()[-1]) == (130, "[trainer] saved")


# Like Transformers' `enable_jit_checkpoint`, it goes on with its step, which needs the server and a data loader.
PREEMPTED = """
import os, signal, subprocess, time, urllib.request
loader, asked = subprocess.Popen(["sh", "-c", "trap '' INT; read line"], stdin=subprocess.PIPE), []
for number in signal.SIGINT, signal.SIGTERM:
    signal.signal(number, lambda *_: asked.append(True))
time.sleep(0.2)
print("pid", os.getpid())
while not asked:
    time.sleep(0.01)
time.sleep(0.5)
reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(os.environ["CROSSCARD_SERVER_URL"])
print("saved", reply.status, loader.poll())
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("wrapped", [False, True], ids=["plain", "wrapped"])
def test_the_server_outlasts_a_trainer_that_is_saving(start, number, wrapped):
    wrapper = f"import os, shlex; os.spawnv(os.P_WAIT, {sys.executable!r}, shlex.split({python(PREEMPTED)!r}))"
    run = job(start, "--stop-timeout", "30", trainer=wrapper if wrapped else PREEMPTED)
    run.pid("trainer")
    run.launcher.send_signal(number)
    assert (run.finish(), "[trainer] saved 200 None\n" in run.out) == (128 + number, True)


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGINT, "Ctrl-C"), (signal.SIGTERM, "SIGTERM")])
def test_a_role_that_is_cut_off_is_named_with_the_way_to_wait_longer(start, number, cause):
    run = start("--trainer", python("import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)" + SAVING))
    run.pid("trainer")
    run.launcher.send_signal(number)
    assert run.finish() == 128 + number
    assert f"trainer did not end within 0.2 s of {cause}, and is cut off. To wait longer" in run.err


def test_output_that_nobody_reads_does_not_keep_the_roles_alive():
    command = [sys.executable, "-m", "crosscard", "run", "--device", "cpu", "--trainer", "yes"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as launcher:
        while not launcher.stdout.readline().startswith(b"[trainer]"):
            assert launcher.poll() is None
        [_, trainer] = psutil.Process(launcher.pid).children(recursive=True)
        wait_until(lambda: trainer.status() == psutil.STATUS_SLEEPING)
        launcher.kill()
        wait_until(lambda: not trainer.is_running())


def test_a_busy_port_is_refused_before_anything_starts(start):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        port = holder.getsockname()[1]
        run = job(start, port=port)
        assert (run.finish(), run.out) == (2, "")
    assert f"Port {port} on 127.0.0.1 is in use" in run.err


def test_a_port_is_busy_while_another_runs_server_is_still_loading(start):
    port = free_port()
    loading = start("--server", python("import time; time.sleep(600)", "--port", port))
    wait_until(lambda: "waiting for server" in loading.err)
    second = job(start, port=port)
    assert (second.finish(), second.out) == (2, "")
    assert f"Port {port} on 127.0.0.1 is in use" in second.err


@pytest.mark.parametrize(
    ("trainer", "message"),
    [("pyhton t.py", "'pyhton' is not an executable file"), (f"{sys.executable} t.py", "there is no 't.py' in /")],
    ids=["program", "script"],
)
def test_a_mistyped_trainer_is_refused_before_the_server_starts(start, trainer, message):
    run = start("--server", "echo started", "--trainer", trainer)
    assert (run.finish(), run.out) == (2, "")
    assert message in run.err


def test_no_shell_reads_the_command(start):
    run = start("--trainer", "echo $HOME $(echo a) `echo b` * 'c; echo d'")
    assert (run.finish(), run.out) == (0, "[trainer] $HOME $(echo a) `echo b` * c; echo d\n")


def test_output_stays_text(start):
    data = b"\x1b[31mred\x1b[0m [bold]\x1b]0;title\x07\xff\r\n\r10%\r100%\n\n"
    run = start("--trainer", python(f"import os; os.write(2, {data!r} + b'x' * 70000)"))
    assert run.finish() == 0
    lines = ["red [bold]0;title\\x07\ufffd", "10%", "100%", "", "x" * 65536, "x" * 4464]
    assert run.out == "".join(f"[trainer] {line}\n" for line in lines)
