import os
import signal
import subprocess
import sys

import psutil
import pytest

from crosscard import UsageError
from crosscard.cards.child import Job, probe_timeout, run_children
from tests.level_zero import hosts
from tests.waiting import wait_until

LIST = "cards.level_zero:list_devices"


def test_a_hang_and_a_crash_are_results_and_leave_no_process():
    jobs = [Job(LIST, host.env()) for host in (hosts.HANGING, hosts.CRASHING)]
    before = psutil.Process().children()
    hang, crash = run_children(jobs, 1)
    assert (hang.status, hang.step, crash.status, crash.step) == ("hang", "zeInit", "crash", "zeInit")
    assert set(psutil.Process().children()) <= set(before)


def test_partners_are_stopped_by_the_first_failure():
    outcomes = run_children([Job(LIST, hosts.HANGING.env()), Job(LIST, hosts.CRASHING.env())], 200, partners=True)
    assert [outcome.status for outcome in outcomes] == ["stopped", "crash"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_hung_child_ends_with_the_command(number):
    env = hosts.HANGING.env(CROSSCARD_PROBE_TIMEOUT="200")
    with subprocess.Popen([sys.executable, "-m", "crosscard", "devices"], env=env) as command:
        [child] = wait_until(psutil.Process(command.pid).children)
        wait_until(lambda: any("test_driver" in region.path for region in child.memory_maps()))
        os.kill(command.pid, number)
        command.wait(30)  # long before the probe's own deadline

    def ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(ended)


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "20s"])
def test_a_bad_timeout_is_refused(value):
    with pytest.raises(UsageError, match=f"CROSSCARD_PROBE_TIMEOUT is '{value}'"):
        probe_timeout({"CROSSCARD_PROBE_TIMEOUT": value})
