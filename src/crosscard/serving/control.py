"""The server-control protocol: all that a trainer asks of a server, apart from the weights themselves."""

from collections.abc import Sequence
from typing import Annotated, Literal, Protocol

import msgspec

from crosscard import errors
from crosscard.errors import CrosscardError
from crosscard.serving.policy.served import ServedModel
from crosscard.text import printable

MAX_TIMEOUT = 86_400.0

PauseMode = Literal["wait", "keep", "abort"]


class Connect(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Asks the workers to connect to the address that their operator allowed. No request names an address."""

    replica: Annotated[str, msgspec.Meta(max_length=64)] = "0"
    timeout: Annotated[float, msgspec.Meta(gt=0, le=MAX_TIMEOUT)] = 60.0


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


class ServerControl(Protocol):
    """One server, as its trainer controls it. Every call has a deadline, and fails with a `CrosscardError`.

    Controls share nothing, so calls to different servers may run at once, and one may fail alone.
    """

    url: str
    workers: int
    """How many receivers the server has. Known after `inspect`."""

    @property
    def status(self) -> WorkerStatus:
        """The first worker's, as of `inspect`."""

    def wait_until_healthy(self, seconds: float) -> None:
        """Return once the server answers, asking at least once."""

    def inspect(self, pause: PauseMode | None = None) -> None:
        """Learn about the workers. Refuse a server that cannot take a sync, or cannot pause in this mode."""

    def prepare(self, request: Connect, timeout: float) -> ServedModel | None:
        """Have every worker connect and check the manifest, while the trainer calls `Sender.prepare`."""

    def score(self, tokens: Sequence[int]) -> Sequence[float]:
        """Each token's log-probability after those before it, for as many as the server's context has room for."""

    def is_paused(self) -> bool:
        """Whether anyone has paused the server."""

    def is_fit_to_run(self) -> bool:
        """Whether the weights are whole, and all memory is awake."""

    def pause(self, mode: PauseMode) -> None:
        """Return once nothing generates."""

    def clear_caches(self) -> None:
        """Forget what the old weights computed."""

    def update(self, timeout: float) -> Sequence[WorkerStatus]:
        """Have every worker receive one version, while the trainer sends it."""

    def is_resumable(self) -> bool:
        """Whether the last `update` left the server for the trainer to resume, and not for whoever wakes it."""

    def resume(self, timeout: float | None = None) -> None:
        """Generate again. A server whose weights are incomplete must stay paused."""


def reported_error(url: str, name: str, message: str) -> CrosscardError:
    """The error that a worker of the server at `url` reported by its class's name."""
    kind = vars(errors).get(name)
    if isinstance(kind, type) and issubclass(kind, CrosscardError):
        return kind(printable(f"{url}: {message}"))
    return CrosscardError(printable(f"{url}: {name}: {message}"))
