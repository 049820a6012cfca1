"""What one sync did."""

from dataclasses import dataclass, field
from typing import Literal, get_args

Mode = Literal["dense", "delta"]
Verified = Literal["weights", "transfer", "nothing"]
"""From the strongest down."""


def weaker(one: Verified, other: Verified) -> Verified:
    return max(one, other, key=get_args(Verified).index)


@dataclass(frozen=True)
class Report:
    """What one sync did, as both sides see it."""

    version: int
    """The caller's number, or else one more than the last, from 1."""
    mode: Mode
    """`delta` when any part of the model travelled as its changes alone."""
    wire_bytes: int
    """Frames and control messages between the sender and one receiver; the largest, where there are several."""
    seconds: float
    dense_bytes: int = 0
    """The size of the weights in the receivers' dtypes."""
    changed: float | None = None
    """The share of 16-bit words that differ from the last version. None when nothing was compared."""
    dense_reason: str | None = None
    """Why `mode` is `dense`, or which tensors of a delta went whole for want of a baseline."""
    verified: Verified = "nothing"
    """What the checksum covered: the live `weights`, or only the `transfer` where a loader transforms them."""
    repaired: tuple[str, ...] = ()
    """Tensors that failed the checksum and were sent again, and those of the base that went with an adapter."""
    stages: dict[str, float] = field(default_factory=dict)
    """Seconds spent in each stage. The sender's stages overlap the receiver's."""
    paths: tuple[str, ...] = ()
    """For each receiver, the transport and how each side reaches it, such as `shm (pinned to pinned)`."""
    pause_seconds: float | None = None
    """How long a vLLM server was paused."""
    staged: bool = False
    """Whether the whole version reached the servers before their pause."""
    unstaged_reason: str | None = None
    """Why some of it travelled during the pause."""
    caught_up: tuple[str, ...] = ()
    """The servers that lacked the last version, and were sent this one whole after the others had their delta."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The servers that do not hold this version, each with its error. Only `min_servers` allows any."""
    fallback: dict[str, str] = field(default_factory=dict)
    """The tensors that go through a server's own reload, each with the reason. `*` stands for the whole model."""
    reloaded: tuple[str, ...] = ()
    """The named ones that were reloaded for this version, as they or others of their layer had changed."""
