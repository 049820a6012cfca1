"""Where `.ci/intel-env` put Intel's software, and how to start it. `.ci/run intel` fetches it."""

import functools
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import pytest

import crosscard
from tests.level_zero.hosts import scratch

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "crosscard-ci"
FOLDER = Path(os.environ.get("CROSSCARD_CI_CACHE") or _CACHE) / "intel"
ROOT = Path(__file__).parents[2]
SOURCES = [Path(crosscard.__file__).parents[1], ROOT]
SUB_GROUP_SIZES = {"bmg": [16, 32], "dg2": [8, 16, 32], "pvc": [16, 32]}
"""By the compiler's name for each target. test_driver.py checks them against the driver."""
WIDE = bool(os.environ.get("CROSSCARD_TEST_WIDE"))
"""Every host, mask and kernel variant, which `.ci/intel-matrix` asks for."""


def sid():
    folder = FOLDER / "sid"
    if (folder / "unavailable").exists():
        pytest.skip(f"needs packages that Debian sid did not supply: {(folder / 'unavailable').read_text().strip()}")
    if not (folder / "versions").exists():
        pytest.skip("needs Intel's driver and compiler, which `.ci/run intel-env` fetches")
    return folder


def under_sid(*options, first=()):
    """The start of a command that runs a program with sid's C library, which Intel's libraries need."""
    libraries = sid() / "usr/lib/x86_64-linux-gnu"
    path = ":".join(map(str, [*first, libraries]))
    return [str(libraries / "ld-linux-x86-64.so.2"), "--library-path", path, *map(str, options)]


def ocloc():
    return under_sid(next(sid().glob("usr/bin/ocloc*")))


def triton_env():
    """An environment in which `import triton` gives Intel's, and OpenCL has Intel's CPU runtime."""
    folder = FOLDER / "triton"
    packages = next(folder.glob("**/triton_xpu-*.dist-info"), None) if folder.exists() else None
    if packages is None:
        pytest.skip("needs Intel's Triton, which `.ci/run intel-env` fetches")
    libraries = next(folder.glob("**/libintelocl.so")).parent
    return {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")} | {
        "PYTHONPATH": os.pathsep.join(map(str, [packages.parent, *SOURCES])),
        "LD_LIBRARY_PATH": str(libraries),
        "OCL_ICD_FILENAMES": str(libraries / "libintelocl.so"),
        "TRITON_CACHE_DIR": str(scratch() / "triton-cache"),
    }


@functools.cache
def driver_python(packages=True, loader=None):
    """An interpreter that loads Intel's driver over xe.c, as do those that it starts. `loader` replaces sid's."""
    folder = Path(tempfile.mkdtemp(dir=scratch()))
    venv.create(folder, symlinks=True)
    if packages:
        site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        (site / "ours.pth").write_text("\n".join(map(str, [*SOURCES, sysconfig.get_path("purelib")])))
    if loader:
        (folder / "libze_loader.so.1").symlink_to(loader)
    # The loader looks for drivers on LD_LIBRARY_PATH, where sid's C library would break every other program.
    (folder / "libze_intel_gpu.so.1").symlink_to(sid() / "usr/lib/x86_64-linux-gnu/libze_intel_gpu.so.1")
    python = folder / "bin/driver-python"
    # Python takes sys.executable from argv[0].
    command = under_sid(
        "--preload", _kernel_driver(), "--argv0", python, Path(sys.executable).resolve(), first=[folder]
    )
    python.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH={shlex.quote(str(folder))} exec {shlex.join(command)} "$@"\n')
    python.chmod(0o755)
    return str(python)


@functools.cache
def _kernel_driver():
    for header in "drm/xe_drm.h", "libdrm/drm.h", "libdrm/drm_mode.h":
        shutil.copy(sid() / "usr/include" / header, scratch())
    library = scratch() / "xe.so"
    source = Path(__file__).with_name("xe.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-I", scratch(), "-o", library, source], check=True)
    return library
