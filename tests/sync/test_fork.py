import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("transport", ["gloo", "shm", "tls"])
def test_a_forked_child_ends_and_its_parent_carries_on(pytestconfig, address, transport):
    command = [sys.executable, "-m", "tests.sync.forking", address, transport]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}  # torch's own thread pool does not survive a fork
    done = subprocess.run(command, cwd=pytestconfig.rootpath, env=env, capture_output=True, text=True, timeout=200)
    assert done.stdout.splitlines() == [f"{way} 7 delta" for way in ("exit", "close", "drop", "sync")], done.stderr
    assert done.returncode == 0, done.stderr
