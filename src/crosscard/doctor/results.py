"""What probing found. `doctor --json` prints these records, so their fields are public."""

from typing import Literal

import msgspec

from crosscard.cards import Card
from crosscard.doctor.probes import STAYED_DENSE
from crosscard.explain.findings import Finding

FORMAT = 1
"""Rises when a field goes or changes its meaning. New fields, probes and findings leave it as it is."""

Name = Literal["allocate", "host-ram", "peer-copy", "free-memory", "broadcast", "sync"]
Status = Literal["pass", "fail", "error", "hang", "crash", "skip"]
LEVEL_ZERO = "level-zero"
TORCH = "torch"
VLLM = "vllm"


class Probe(msgspec.Struct, frozen=True):
    """One experiment. `fail` is a wrong result, and `error` a call that refused."""

    name: str
    """A `Name`, or one that a later release has added."""
    layer: str
    """`level-zero`, `torch` or `vllm`; for a broadcast or a sync, the transport."""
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
    """What the card had free after an allocation failed or vLLM read 0, where the driver tells."""

    @property
    def failed(self) -> bool:
        return self.status not in ("pass", "skip")

    @property
    def read_zero(self) -> bool:
        """vLLM found no memory free, and would not start."""
        return self.name == "free-memory" and self.status == "fail"

    @property
    def stayed_dense(self) -> bool:
        """The sync arrived, but could not send its changes alone."""
        return self.name == "sync" and self.status == "pass" and STAYED_DENSE in self.detail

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
    """Everything that one run of the doctor found."""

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
