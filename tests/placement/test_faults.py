"""Kills and freezes the launcher and its supervisor at seeded moments, while their roles sync.

CROSSCARD_TEST_FAULTS sets how many times.
"""

import itertools
import os
import random
import shlex
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.waiting import wait_until

pytestmark = pytest.mark.slow
FAULTS = int(os.environ.get("CROSSCARD_TEST_FAULTS", "4"))
KINDS = itertools.product(("delta", "dense"), ("launcher", "supervisor"), ("SIGKILL", "SIGSTOP"))


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(itertools.islice(itertools.cycle(KINDS), FAULTS))), ids=str)
def test_nothing_outlives_a_launch_that_is_struck_during_a_sync(start, seed, kind):
    mode, victim, fault = kind
    program = [sys.executable, str(Path(__file__).with_name("syncing.py"))]
    roles = [part for role in ("server", "trainer") for part in (f"--{role}", shlex.join([*program, role, mode]))]
    run = start(*roles, "--freeze-timeout", "1")
    wait_until(lambda: f"holds {mode}" in run.out, 120)
    trainer = psutil.Process(run.pid("trainer"))
    time.sleep(random.Random(seed).uniform(0, 0.2))  # many syncs long
    (run.launcher if victim == "launcher" else trainer.parent()).send_signal(signal.Signals[fault])
    struck = time.monotonic()
    if (victim, fault) == ("launcher", "SIGSTOP"):  # the job does not need it
        before = run.out.count("holds")
        wait_until(lambda: run.out.count("holds") > before + 20)
        run.launcher.kill()
        struck = time.monotonic()
    wait_until(lambda: not run.leftovers())
    seconds = time.monotonic() - struck
    print(f"{fault} to the {victim}: nothing left after {seconds:.2f} s")
    assert seconds < 5
    assert run.finish() != 0
    assert "AssertionError" not in run.out
