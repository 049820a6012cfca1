"""`crosscard run` launches a layout that works, or refuses with the reason, on each host of the test driver."""

import shlex
import sys
from pathlib import Path

import pytest

from tests.level_zero import hosts
from tests.level_zero.hosts import crosscard

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    def run(host, *options, **variables):
        role = [sys.executable, str(Path(__file__).with_name("role.py"))]
        commands = [f"--{name}={shlex.join([*role, name, str(tmp_path)])}" for name in ("server", "trainer")]
        done = crosscard("run", *commands, *options, env=host.env(**variables))
        return done, {path.name: path.read_text() for path in tmp_path.iterdir()}

    return run


@pytest.mark.parametrize(
    ("host", "trainer", "server"),
    [
        (hosts.HEALTHY_PAIR, "83/0", "87/0"),
        (hosts.FALSE_OOM, "83/0", "87/0"),
        (hosts.IGPU_AND_PAIR, "83/0", "87/0"),
        (hosts.TWO_TILES, "9a/1", "9a/2"),
    ],
    ids=["healthy", "false-oom", "igpu", "tiles"],
)
def test_launches(run, host, trainer, server):
    done, seen = run(host, ZE_ENABLE_PCI_ID_DEVICE_ORDER="1")
    assert done.returncode == 0, done.stderr
    assert seen == {"trainer": trainer, "server": server}
    assert "layout mask, transport shm: passed the probes" in done.stderr
    assert done.stderr.count("probing") == 2  # Each card alone, and nothing that the plan does not depend on.


@pytest.mark.parametrize(
    ("host", "id"),
    [(hosts.FULL_CARD, "true-oom"), (hosts.HANGING, "driver-hang"), (hosts.CRASHING, "driver-crash")],
)
def test_refuses(run, host, id):
    done, seen = run(host)
    assert (done.returncode, seen) == (1, {})
    assert f"{id}: " in done.stderr
    assert "Nothing was started" in done.stderr


def test_debug_keys_need_consent(run):
    done, seen = run(hosts.FALSE_OOM, "--layout", "index")
    assert (done.returncode, seen) == (1, {})
    assert "false-oom: " in done.stderr
    assert "--allow-debug-keys consents" in done.stderr

    done, seen = run(hosts.FALSE_OOM, "--layout", "index", "--allow-debug-keys")
    assert (done.returncode, seen["server"]) == (0, "83/0 87/0"), done.stderr
    assert "server gets NEOReadDebugKeys=1 ForceZeDeviceCanAccessPerReturnValue=0" in done.stderr


def test_without_probes_the_roles_meet_the_fault(run):
    done, seen = run(hosts.FALSE_OOM, "--layout", "index", "--no-probe")
    assert (done.returncode, seen) == (1, {})
    assert "probing" not in done.stderr
    assert "ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY" in done.stdout
