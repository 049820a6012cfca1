"""Intel hosts played by driver.c behind the real Level Zero loader.

`HEALTHY_PAIR.env()` is an environment in which crosscard, and whatever it starts, sees that host.
"""

import atexit
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest

HERE = Path(__file__).parent
HEADERS = Path("/usr/include/level_zero")
XPU_TORCH = str(HERE / "xpu_torch")
"""On PYTHONPATH, this gives the real torch an `xpu` device whose hardware is the test driver."""

_VISIBILITY = ("ZE_", "ZES_", "ONEAPI_", "NEO", "CCL_", "CROSSCARD_")


@dataclass(frozen=True)
class Gpu:
    bus: int
    name: str = "Intel(R) Arc(TM) B580 Graphics"
    family: int = 0
    integrated: bool = False
    tiles: int = 1
    mib: int = 12288
    free_mib: int = 12000


@dataclass(frozen=True)
class Host:
    gpus: tuple[Gpu, ...]
    faults: str = ""
    """See the head of driver.c."""
    build: int = 39000

    def env(self, **variables):
        lines = [f"{g.bus} {g.family} {g.integrated:d} {g.tiles} {g.mib} {g.free_mib} {g.name}" for g in self.gpus]
        return {
            **{name: value for name, value in os.environ.items() if not name.startswith(_VISIBILITY)},
            "CUDA_VISIBLE_DEVICES": "",
            "ZE_ENABLE_ALT_DRIVERS": str(_driver()),
            "TEST_DRIVER_GPUS": "\n".join(lines),
            "TEST_DRIVER_FAULTS": f" {self.faults} ",
            "TEST_DRIVER_BUILD": str(self.build),
            **({"CROSSCARD_PROBE_TIMEOUT": "1"} if "hang:" in self.faults else {}),
            **variables,
        }


PAIR = (Gpu(0x83), Gpu(0x87))
TRIO = (*PAIR, Gpu(0x8B))
IGPU = Gpu(0, "Intel(R) Graphics", family=2, integrated=True)

HEALTHY_PAIR = Host(PAIR)
FALSE_OOM = Host(PAIR, "peer-residency", build=37020)
FULL_CARD = Host((Gpu(0x83), Gpu(0x87, free_mib=1)))
IGPU_AND_PAIR = Host((IGPU, *PAIR))
TWO_TILES = Host((Gpu(0x9A, "Intel(R) Data Center GPU Max 1550", tiles=2, mib=131072),))
HANGING = Host(PAIR, "hang:zeInit")
CRASHING = Host(PAIR, "crash:zeInit")


def crosscard(*arguments, env, cwd=None):
    """Runs the command, and returns it finished."""
    command = [sys.executable, "-m", "crosscard", *map(str, arguments)]
    return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=280)


def require_headers():
    if not (HEADERS.exists() and shutil.which("cc")):
        pytest.skip("needs a C compiler, libze1 and libze-dev")


@functools.cache
def bare_python():
    """An interpreter with no package at all: no crosscard, and no torch."""
    venv.create(scratch() / "bare", symlinks=True)
    return str(scratch() / "bare/bin/python")


@functools.cache
def scratch():
    folder = Path(tempfile.mkdtemp(prefix="crosscard-test-driver-"))
    atexit.register(shutil.rmtree, folder)
    return folder


@functools.cache
def _driver():
    require_headers()
    # The loader rejects a driver that lacks any table, so those that driver.c leaves out are exported empty.
    declared = "".join(header.read_text() for header in HEADERS.glob("ze*_ddi.h"))
    getters = sorted(set(re.findall(r"^(ze\w?Get\w+ProcAddrTable)\(", declared, re.MULTILINE)))
    stubs, library = scratch() / "stubs.c", scratch() / "libze_test_driver.so"
    stubs.write_text("".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in getters))
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", library, HERE / "driver.c", stubs], check=True)
    return library
