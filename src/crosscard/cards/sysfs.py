"""What the kernel says about GPUs on the PCI bus, whether or not a runtime can see them."""

import os
from dataclasses import replace
from pathlib import Path

from crosscard.cards.card import Card

PCI_DEVICES = Path("/sys/bus/pci/devices")
DRI = Path("/dev/dri")

_INTEL = "0x8086"
_GENERATIONS = {"2.5": 1, "5.0": 2, "8.0": 3, "16.0": 4, "32.0": 5, "64.0": 6}
_SMALL_BAR = 256 << 20


def with_kernel_facts(card: Card) -> Card:
    """`card` with its DRM nodes and NUMA node, and for an Intel card its real link."""
    if card.pci is None or not _read(PCI_DEVICES / card.pci / "class").startswith("0x03"):
        return card
    folder = (PCI_DEVICES / card.pci).resolve()
    node = _read(folder / "numa_node")
    card = replace(card, drm_nodes=_drm_nodes(folder), numa_node=int(node) if node.isdigit() else None)
    if card.device != "xpu" or card.integrated:
        return card
    # An Arc GPU sits behind a switch on its own board and always reports 2.5 GT/s x1. The slot's link is two up.
    board = folder.parent.parent
    port = board if _read(board / "vendor") == _INTEL and _read(board.parent / "vendor") else folder
    # The current speed drops when the card idles, so take the best that both ends support.
    speeds = [_GENERATIONS.get(_read(end / "max_link_speed").split(" ")[0]) for end in (port, port.parent)]
    lanes = _read(port / "current_link_width")
    if speeds[0] and lanes.isdigit() and 0 < int(lanes) <= 32:
        return replace(card, pcie_generation=min(filter(None, speeds)), pcie_lanes=int(lanes))
    return card


def intel_gpus() -> list[str]:
    """The PCI addresses of Intel display controllers."""
    folders = sorted(PCI_DEVICES.glob("*"))
    return [f.name for f in folders if _read(f / "vendor") == _INTEL and _read(f / "class").startswith("0x03")]


def is_integrated(pci: str) -> bool:
    return pci == "0000:00:02.0"


def kernel_driver(pci: str) -> str | None:
    link = PCI_DEVICES / pci / "driver"
    return link.resolve().name if link.exists() else None


def why_unseen(pci: str) -> str | None:
    """What the kernel shows that would keep the runtime from the GPU at `pci`."""
    folder, driver = PCI_DEVICES / pci, kernel_driver(pci)
    if driver not in ("xe", "i915"):
        return f"it is bound to {driver or 'no kernel driver'}, and needs xe or i915"
    for node in (Path(node) for node in _drm_nodes(folder) if "renderD" in node):
        if not node.exists():
            return f"{node} is missing. In a container, pass --device {DRI}"
        if not os.access(node, os.R_OK | os.W_OK):
            return f"no permission to open {node}. Join its group, {node.stat().st_gid} (Docker: --group-add)"
    bars = [[int(word, 16) for word in line.split()] for line in _read(folder / "resource").splitlines()[:6]]
    largest = max((end - start + 1 for start, end, _ in bars if end), default=0)
    if driver == "xe" and not is_integrated(pci) and 0 < largest <= _SMALL_BAR:
        return f"its BAR is only {largest >> 20} MiB. Turn on Resizable BAR and Above 4G Decoding in the firmware"
    return None


def _drm_nodes(folder: Path) -> tuple[str, ...]:
    return tuple(str(DRI / node.name) for node in sorted(folder.glob("drm/[cr]*")) if "control" not in node.name)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
