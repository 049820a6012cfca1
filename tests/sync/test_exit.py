"""A script that ends on a sync exits cleanly, however late gloo's threads run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("senders", [["0", "1"], ["sender"]], ids=["sharded", "gloo transport"])
@pytest.mark.slow
def test_a_sync_may_be_the_last_act(senders, address, tmp_path):
    library = tmp_path / "late.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, HERE / "late_gloo.c"], check=True)
    env = {**os.environ, "LD_PRELOAD": str(library), "GLOO_SOCKET_IFNAME": "lo"}
    commands = [[sys.executable, HERE / "last_call.py", role, Path(address).parent] for role in (*senders, "receiver")]
    scripts = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for command in commands]
    try:
        outputs = [script.communicate(timeout=100)[0] for script in scripts]
    finally:
        for script in scripts:
            script.kill()
    assert [script.returncode for script in scripts] == [0] * len(scripts)
    assert int(outputs[0].splitlines()[-1]) > 0, "no thread was delayed, so nothing was tested"
