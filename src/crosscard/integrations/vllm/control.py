"""What a vLLM worker answers to a trainer. Fields may be added, with defaults, within one control version."""

import msgspec

from crosscard.policy.adapter import AdapterRoom
from crosscard.policy.reading import Reading
from crosscard.policy.served import ServedModel
from crosscard.protocol import LastSync

CONTROL_VERSION = 3


class Status(msgspec.Struct, frozen=True):
    """One worker's answer to any call."""

    control_version: int
    vllm_version: str
    address: str
    address_is_default: bool
    scheduler_sleeps: bool
    """Whether `/sleep?level=0` pauses this server."""
    asleep: tuple[str, ...]
    torn: bool
    """Whether the weights hold part of a version, or one that failed its check."""
    fallback: str | None
    error: tuple[str, str] | None = None
    """The class and message of what the call raised."""
    patches: dict[str, str] = {}
    """What became of each of crosscard's patches of vLLM."""
    refusal: str | None = None
    """Why the worker will take no sync."""
    model: ServedModel | None = None
    """Only in the answer to `crosscard_prepare`."""
    version: int | None = None
    """The last version that was verified here."""
    pause_seconds: float | None = None
    """In the answer to a commit, how long the engine stood still."""
    drain_seconds: float = 0.0
    """How much of that it waited for running requests."""
    reaches_engine: bool = False
    """Whether the worker is in its engine's process, as it is on one card."""
    adapter: AdapterRoom | None = None
    """On a server that can take an adapter alone."""
    last_sync: LastSync | None = None
    readings: list[Reading] = []
    """Only in the answer to `crosscard_read_back`."""
    failed_check: str | None = None
    """What a trainer found wrong with the version."""
    reply: str = ""
    """In JSON, what `crosscard_probe` or `crosscard_read_base` found."""
