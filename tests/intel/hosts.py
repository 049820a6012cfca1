"""Hosts for Intel's real driver: the /dev and /sys that xe.c shows it, and the variables that go with them."""

import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path

from tests.intel.stack import ROOT, driver_python
from tests.level_zero.hosts import scratch

# Revision and device id, graphics IP version, GiB and tiles. An A770 of revision 0 would be a prototype.
KINDS = {
    "b580": "e20b 20 1 12 1",
    "b60": "e211 20 1 24 1",
    "b70": "e223 20 2 32 1",
    "a770": "0856a0 12 55 16 1",
    "igpu": "64a0 20 4 0 1",
    "unknown": "e211 99 1 24 1",
    "pvc": "2f0bd5 0 0 64 2",
}
NO_EXECUTION = {"NEOReadDebugKeys": "1", "EnableNullHardware": "1", "EnableDirectSubmission": "0"}
"""The driver does not wait for commands, so a copy returns at once and delivers nothing."""
HOST_COPIES = {
    "ExperimentalCopyThroughLock": "1",
    "RenderCompressedBuffersEnabled": "0",
    "ExperimentalH2DCpuCopyThreshold": str(1 << 30),
    "ExperimentalD2HCpuCopyThreshold": str(1 << 30),
}
"""The driver copies between the host and a card with the CPU, so those copies do arrive. Not for an iGPU."""
PEER_ACCESS = {"ForceZeDeviceCanAccessPerReturnValue": "1"}
"""The answer of the drivers that have the false OOM. Newer ones first try whether the kernel refuses."""

_STEERING = ("ZE_", "ZES_", "ONEAPI_", "NEO", "CCL_", "CROSSCARD_", "LD_", "PYTHONPATH")


def host(kinds, keys=NO_EXECUTION | HOST_COPIES, **variables):
    """The environment of a host such as "igpu b60 b60". Render nodes go in that order, and PCI buses against it."""
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(_STEERING)},
        "CUDA_VISIBLE_DEVICES": "",
        "NEO_CACHE_PERSISTENT": "0",
        "XE_ROOT": str(_tree(kinds, "XE_SMALL_BAR" in variables)),
        **keys,
        **variables,
    }


def python(*arguments, env, **options):
    command = [driver_python(**options), *map(str, arguments)]
    return subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=280)


def crosscard(*arguments, env):
    return python("-m", "crosscard", *arguments, env=env)


def doctor(env):
    done = crosscard("doctor", "--json", "--python", driver_python(packages=False), env=env)
    assert done.returncode in (0, 1) and done.stdout, done.stderr
    return json.loads(done.stdout)


@functools.cache
def _tree(kinds, small_bar):
    root = Path(tempfile.mkdtemp(dir=scratch()))
    (root / "sys/bus/pci/drivers/xe").mkdir(parents=True)

    def link(path, target):
        path = root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(Path(os.path.relpath(target.parent, path.parent), target.name))

    for number, kind in enumerate(kinds.split()):
        bus = 0x83 - 0x10 * number
        # The slot, the two ports of the switch on the card's board, and the GPU.
        chain = [f"0000:00:1{number}.0", f"0000:{bus - 2:x}:00.0", f"0000:{bus - 1:x}:01.0", f"0000:{bus:x}:00.0"]
        chain = ["0000:00:02.0"] if kind == "igpu" else chain
        folder = root / "sys/devices/pci0000:00"
        for depth, pci in enumerate(chain):
            folder /= pci
            folder.mkdir(parents=True)
            speed, lanes = ("16.0 GT/s PCIe", 8) if depth < 2 else ("2.5 GT/s PCIe", 1)
            facts = {"vendor": "0x8086", "class": "0x030000" if pci == chain[-1] else "0x060400", "numa_node": -1}
            facts |= {"max_link_speed": speed, "max_link_width": lanes, "current_link_width": lanes}
            facts["resource"] = f"{1 << 40:#x} {(1 << 40) + (1 << (28 if small_bar else 35)) - 1:#x} 0x14220c"
            for name, value in facts.items():
                (folder / name).write_text(f"{value}\n")
            link(f"sys/bus/pci/devices/{pci}", folder)
        link(folder / "driver", root / "sys/bus/pci/drivers/xe")
        for minor, node, suffix in (
            (number, f"card{number}", "card"),
            (128 + number, f"renderD{128 + number}", "render"),
        ):
            link(folder / "drm" / node / "device", folder)
            link(f"sys/dev/char/226:{minor}", folder / "drm" / node)
            link(f"sys/class/drm/{node}", folder / "drm" / node)
            link(f"dev/dri/by-path/pci-{pci}-{suffix}", root / "dev/dri" / node)
            (root / "dev/dri" / node).write_text(f"{minor} {KINDS[kind]}\n")
    return root
