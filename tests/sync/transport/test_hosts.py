"""One trainer, with a replica on its own host and one on another."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.hosts import ADDRESSES, two_hosts

PROGRAM = """
import json, sys, crosscard
from tests.sync.pairs import model, nudge
from tests.sync.remote import digest

role, address = sys.argv[1:]
weights = model(seed=0 if role == "trainer" else 50)
with crosscard.Sender(address, 2) if role == "trainer" else crosscard.Receiver(address, weights) as end:
    for step in range(3):
        if role == "trainer":
            nudge(weights, 0.02, seed=step)
        report = end.send(weights) if role == "trainer" else end.receive()
print(json.dumps([digest(weights), report.mode, sorted(report.paths), report.repaired]))
"""


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make network namespaces")
def test_the_local_replica_uses_shm_and_the_remote_one_tls(pytestconfig):
    options = {
        "env": {**os.environ, "CROSSCARD_TOKEN": "secret"},
        "cwd": pytestconfig.rootpath,
        "stdout": subprocess.PIPE,
    }
    with two_hosts("1gbit") as (here, there):
        processes = [
            subprocess.Popen([*host, sys.executable, "-c", PROGRAM, role, f"tcp://{ADDRESSES[0]}:29500"], **options)
            for host, role in [(here, "trainer"), (here, "server"), (there, "server")]
        ]
        try:
            results = [json.loads(process.communicate(timeout=120)[0]) for process in processes]
        finally:
            for process in processes:
                process.kill()
    assert results == [[results[0][0], "delta", ["shm (host to host)", "tls (host to host)"], []]] * 3
