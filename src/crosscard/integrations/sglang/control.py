"""What a trainer and an SGLang server say to each other. Fields may be added, with defaults, within one version."""

from typing import Annotated, Any, Literal

import msgspec

from crosscard.policy.served import ServedModel
from crosscard.protocol import MAX_TIMEOUT, PauseMode

CONTROL_VERSION = 2

Failure = tuple[str, str]
"""The class and message of an error."""


class Call(msgspec.Struct, frozen=True, omit_defaults=True):
    """The payload of a request. `ping` is answered by the front end alone."""

    call: Literal["ping", "status", "prepare", "commit", "restore", "score", "decode", "halt"]
    connect: dict[str, Any] = {}
    """For `prepare`, a `Connect`."""
    pause: PauseMode | None = None
    seconds: Annotated[float, msgspec.Meta(gt=0, le=MAX_TIMEOUT)] = 60.0
    """How long `commit` may wait for running requests."""
    tokens: list[int] = []
    """For `score`, and the prompt for `decode`."""
    count: Annotated[int, msgspec.Meta(ge=0, le=1024)] = 0
    """How many tokens to decode."""
    why: str = ""
    """For `halt`."""


class Status(msgspec.Struct, frozen=True):
    """One tensor-parallel rank's answer."""

    address: str = ""
    address_is_default: bool = False
    asleep: tuple[str, ...] = ()
    torn: bool = False
    """Whether the weights hold part of a version, or one that failed its check."""
    fallback: str | None = None
    version: int | None = None
    """The last version that was verified here."""
    model: ServedModel | None = None
    """Only in the answer to `prepare`."""
    error: Failure | None = None


class Answer(msgspec.Struct, frozen=True):
    """The server's answer to any call."""

    control_version: int = CONTROL_VERSION
    model_name: str = ""
    starting: bool = False
    paused: bool = False
    workers: list[Status] = []
    error: Failure | None = None
    pause_seconds: float | None = None
    """In the answer to `commit`, how long the server took no new request."""
    drain_seconds: float = 0.0
    """How much of that it waited for running requests."""
    scores: list[float | None] = []
    tokens: list[int] = []
    """Those that `decode` made."""
    context: int = 0
