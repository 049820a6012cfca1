"""The records that describe a host's cards."""

from dataclasses import dataclass
from typing import Literal

Device = Literal["xpu", "cuda"]


@dataclass(frozen=True)
class Card:
    """A physical GPU or tile. A property that the driver would not give is None."""

    card: int
    """Its number on the host, whatever the mask."""
    name: str
    uuid: str
    pci: str | None = None
    device: Device = "xpu"
    index: int | None = None
    """Its number under the environment, which is what `--trainer-cards` takes. None when it is hidden."""
    mask_entry: str = ""
    """What names it in `ZE_AFFINITY_MASK` or `CUDA_VISIBLE_DEVICES`."""
    integrated: bool = False
    tile: int | None = None
    """Which tile, or MIG instance, of the GPU at `pci` this is. None for a whole GPU."""
    family: int = 0
    """The Level Zero driver handle it belongs to. A torch process uses the cards of one."""
    memory_bytes: int | None = None
    drm_nodes: tuple[str, ...] = ()
    pcie_generation: int | None = None
    pcie_lanes: int | None = None
    numa_node: int | None = None
    driver_build: str | None = None

    def __str__(self) -> str:
        return f"card {self.card} ({self.name}, {self.pci or self.uuid})"


@dataclass(frozen=True)
class Problem:
    """Something amiss that was met while listing cards."""

    id: Literal["misleading-mask", "bad-selector", "no-device", "driver-hang", "driver-crash"]
    """The finding it amounts to."""
    text: str
    minor: bool = False
    """Worth a mention, but no fault."""
