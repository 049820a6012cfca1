"""What probing found. `doctor --json` prints these records, so their fields are public."""

from typing import Literal

import msgspec

from crosscard.cards import Card
from crosscard.doctor.findings import Finding

FORMAT = 1

Name = Literal["allocate", "host-ram", "peer-copy", "broadcast", "sync"]
Status = Literal["pass", "fail", "error", "hang", "crash", "skip"]
LEVEL_ZERO = "level-zero"
TORCH = "torch"


class Probe(msgspec.Struct, frozen=True):
    """One experiment. `fail` is a wrong result, and `error` a call that refused."""

    name: Name
    layer: str
    """`level-zero` or `torch`; for a broadcast or a sync, the transport."""
    cards: tuple[str, ...]
    """Such as `xpu:1`, by index under the user's environment."""
    visible: Literal["alone", "together"]
    """Whether each process saw only its own card."""
    status: Status
    setting: str = ""
    """The remedy in force, as `NAME=VALUE` words."""
    detail: str = ""
    output: str = ""
    """The last of what a child that did not pass printed."""
    free_bytes: int | None = None
    """What the card had free after an allocation failed, where the driver tells."""

    @property
    def failed(self) -> bool:
        return self.status not in ("pass", "skip")

    @property
    def title(self) -> str:
        what = f"{self.name} through {self.layer} on {' and '.join(self.cards)}"
        visible = "" if "cpu" in self.cards else ", alone" if self.visible == "alone" else ", with peers visible"
        if self.name in ("broadcast", "sync") and visible:
            visible = ", masked" if self.visible == "alone" else ", unmasked"
        return what + visible + (f", with {self.setting}" if self.setting else "")

    def __str__(self) -> str:
        return f"{self.title}: {self.detail or self.status}"


class Examination(msgspec.Struct, frozen=True):
    format: int
    versions: dict[str, str]
    env: dict[str, str]
    """The variables that steer the GPU runtimes."""
    cards: list[Card]
    probes: list[Probe]
    notes: list[str]
    """What is worth knowing and is no fault."""
    findings: list[Finding]
    command: str | None
    """A `crosscard run` line that uses only what passed."""
