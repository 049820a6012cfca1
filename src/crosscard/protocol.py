"""The server-control protocol: all that a trainer asks of a server, apart from the weights themselves."""

import threading
from collections.abc import Sequence
from typing import Annotated, Literal, Protocol

import msgspec

from crosscard import errors
from crosscard.errors import CrosscardError
from crosscard.policy.adapter import Probe, Probed
from crosscard.policy.base import BaseAnswer, BaseQuery
from crosscard.policy.served import ServedModel
from crosscard.sync.messages import Resumed
from crosscard.text import printable

MAX_TIMEOUT = 86_400.0

PauseMode = Literal["wait", "keep", "continue", "abort"]


class Connect(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Asks the workers to connect to the address that their operator allowed. No request names an address."""

    replica: Annotated[str, msgspec.Meta(max_length=64)] = "0"
    timeout: Annotated[float, msgspec.Meta(gt=0, le=MAX_TIMEOUT)] = 60.0
    stage: bool = False
    """Whether they are to stage each version as it comes."""
    adapter: bool = False
    """Whether the versions are LoRA adapters, and not the model's own weights."""


class LastSync(msgspec.Struct, frozen=True):
    """What a worker remembers of the last version that it verified."""

    time: float
    """In seconds since 1970."""
    mode: str
    wire_bytes: int
    dense_bytes: int
    verified: str


class Decoded(msgspec.Struct, frozen=True):
    """Tokens that a server has sampled from its model's own distribution, each with its log-probability."""

    tokens: list[int]
    scores: list[float]


class WorkerStatus(Protocol):
    """What the workers of any server say about themselves."""

    @property
    def address(self) -> str:
        """The worker's CROSSCARD_ADDRESS, or else a name for its socket."""

    @property
    def address_is_default(self) -> bool:
        """Whether `address` is only a name."""

    @property
    def fallback(self) -> str | None:
        """Why every version goes whole through the server's own reload."""


class Cue:
    """Tells a commit that is standing by to go ahead, or that it is off."""

    def __init__(self) -> None:
        self._decided = threading.Event()
        self._withdrawn = False

    def give(self) -> None:
        self._decided.set()

    def withdraw(self) -> None:
        self._withdrawn = True
        self._decided.set()

    def wait(self) -> bool:
        """Whether to go ahead."""
        return self._decided.wait(MAX_TIMEOUT) and not self._withdrawn


class ServerControl(Protocol):
    """One server, as its trainer controls it. Every call has a deadline, and fails with a `CrosscardError`.

    Controls share nothing, so calls to different servers may run at once, and one may fail alone.
    """

    url: str
    workers: int
    """How many receivers the server has. Known after `inspect`."""
    context: int
    """The most tokens in a request. Known after `inspect`."""
    commits_by_socket: bool
    """Whether its one worker takes `Pause`, so that a sync needs no request at all. Known after `prepare`."""

    @property
    def status(self) -> WorkerStatus:
        """The first worker's, as of `inspect`."""

    def wait_until_healthy(self, seconds: float) -> None:
        """Return once the server answers, asking at least once."""

    def inspect(self, pause: PauseMode | None = None) -> None:
        """Learn about the workers. Refuse a server that cannot take a sync, or cannot pause in this mode."""

    def prepare(self, request: Connect, timeout: float) -> ServedModel | None:
        """Have every worker connect and check the manifest, while the trainer calls `Sender.prepare`."""

    def policy_name(self) -> str | None:
        """The adapter that a request must name for the last version, if that was one."""

    def score(self, tokens: Sequence[int], adapter: str | None) -> list[float]:
        """Each token's log-probability after those before it."""

    def decode(self, prompt: Sequence[int], count: int, adapter: str | None, seed: int) -> Decoded:
        """Sample the next tokens, with none of the server's own defaults."""

    def halt(self, why: str) -> None:
        """End the running requests, and take no more until a sync succeeds."""

    def is_paused(self) -> bool:
        """Whether anyone has paused the server."""

    def probe(self) -> None:
        """Ask something that only a server that is up, and not frozen, answers."""

    def commit(self, pause: PauseMode | None, cue: Cue, timeout: float) -> Resumed | None:
        """On `cue`: pause, clear the caches, have every worker write the staged version, and resume.

        With no `pause`, only write. Returns None if the cue is withdrawn. `CommitInSteps` makes one from its parts.
        """

    def restore(self, timeout: float) -> None:
        """Undo the pause of a commit that was given up before any write."""


class AdapterControl(ServerControl, Protocol):
    """The control of a server that has an `AdapterRoom`."""

    def write_probe(self, probe: Probe) -> Probed:
        """Have the server hold `probe` under its name, beside the adapter and by the same means."""

    def read_base(self, query: BaseQuery) -> BaseAnswer:
        """What the workers hold of a trainer's base. Writes nothing."""


def fallback_of(statuses: Sequence[WorkerStatus]) -> str | None:
    return next((status.fallback for status in statuses if status.fallback), None)


def reported_error(url: str, name: str, message: str) -> CrosscardError:
    """The error that a worker of the server at `url` reported by its class's name."""
    kind = vars(errors).get(name)
    if isinstance(kind, type) and issubclass(kind, CrosscardError):
        return kind(printable(f"{url}: {message}"))
    return CrosscardError(printable(f"{url}: {name}: {message}"))
