"""What a trainer and a server say to each other, apart from the weights themselves.

Anyone with the server's API key may make an `OpenCall`, which changes nothing. A `LinkCall` comes only over the
connection that each agent makes to its own CROSSCARD_ADDRESS.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from crosscard import errors
from crosscard.errors import CrosscardError
from crosscard.link.messages import PROTOCOL, Message
from crosscard.policy import base, served
from crosscard.policy.adapter import AdapterRoom, Probe
from crosscard.policy.reading import Reading
from crosscard.sync.messages import Rows
from crosscard.text import printable

ROUTE = "/v1/crosscard"
MIN_VERSION = "X-Crosscard-Min-Version"
MAX_TIMEOUT = 86_400.0

PauseMode = Literal["wait", "keep", "continue", "abort"]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=MAX_TIMEOUT)]


class Version(msgspec.Struct, frozen=True):
    """One set of weights. Within a run, the numbers only grow."""

    run: str
    number: int
    origin: str = ""
    """The trainer's script, or the checkpoint that was pushed."""

    def is_reached_by(self, held: "Version | None") -> bool:
        return held is not None and held.run == self.run and held.number >= self.number


class Call(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    """No call from outside a server names an address or a path."""


class Inspect(Call, frozen=True):
    """Asks every worker for its status."""


class Look(Call, frozen=True):
    """Asks only what an agent knows by itself, and so never waits for its engine."""


class Connect(Call, frozen=True):
    """Has each agent call at its address now, and not at its next try."""


class ReadBack(Call, frozen=True):
    """Asks for checksums of these tensors as the server holds them, or with none, of the synced adapter."""

    manifest: Rows = []


class Generate(Call, frozen=True):
    """Samples `count` tokens from the model's own distribution. With none, scores the prompt after its first token."""

    prompt: list[int]
    count: Annotated[int, msgspec.Meta(ge=0, le=1024)] = 0
    seed: int = 0
    probe: Annotated[int, msgspec.Meta(ge=0, lt=Probe.NUMBERS)] | None = None
    """The number of a `Probe`, to use in place of the policy."""


class Prepare(Call, frozen=True):
    """Has the workers connect, and check the trainer's manifest. It writes nothing."""

    replica: Annotated[str, msgspec.Meta(max_length=64)] = "0"
    timeout: Seconds = 60.0
    adapter: bool = False
    """Whether the versions are LoRA adapters, and not the model's own weights."""


class Commit(Call, frozen=True):
    """Pause, clear the caches, write the staged version and resume. With no `pause`, only write."""

    version: Version
    pause: PauseMode | None
    timeout: Seconds


class Halt(Call, frozen=True):
    """End the running requests, and take no more until a sync succeeds."""

    why: str
    timeout: Seconds


class WriteProbe(Call, frozen=True):
    """Hold `probe` beside the adapter, and by the same means."""

    probe: Probe


class ReadBase(Call, frozen=True):
    """Asks what the workers hold of a trainer's base."""

    query: base.BaseQuery


class Dial(Call, frozen=True):
    """From an agent to its workers: `Prepare`, with the agent's own address."""

    prepare: Prepare
    address: str
    token: str | None


class Watch(Call, frozen=True):
    """From an agent to its workers: someone else is about to call them, or has just done so."""

    after: bool


OpenCall = Inspect | Look | Connect | ReadBack | Generate
LinkCall = Prepare | Commit | Halt | WriteProbe | ReadBase
WorkerCall = Inspect | ReadBack | Dial | Commit | WriteProbe | ReadBase | Watch


class LastSync(msgspec.Struct, frozen=True):
    """The last version that was verified."""

    time: float
    """In seconds since 1970."""
    mode: str
    wire_bytes: int
    dense_bytes: int
    verified: str
    seconds: float


class Status(msgspec.Struct, frozen=True):
    """What a server says of itself. Its workers, its agents and its front end each fill in their part."""

    workers: int = 0
    torn: bool = False
    """Whether the weights hold part of a version."""
    changed: bool = False
    """Whether something else has written or discarded the weights since the last sync."""
    asleep: tuple[str, ...] = ()
    fallback: str | None = None
    """Why versions go through the server's own reload."""
    adapter: AdapterRoom | None = None
    last_sync: LastSync | None = None
    patches: dict[str, str] = {}

    agents: tuple[str, ...] = ()
    """A random id for each engine's. A restart changes them."""
    address: str = ""
    """The server's CROSSCARD_ADDRESS, or else a name for its socket."""
    address_is_default: bool = False
    version: Version | None = None
    paused: bool = False
    failed_check: str | None = None
    trainer: bool = False
    """Whether one is connected."""
    behind: bool = False
    """Whether its trainer has a version that it lacks, or may have."""
    stranded: bool = False
    """Whether it will stay so until the trainer's next sync."""
    totals: dict[str, float] = {}
    """Counters, for `/metrics`."""

    protocol: int = PROTOCOL
    release: str = ""
    model_name: str = ""
    checkpoint: str = ""
    dtype: str = "float32"
    context: int = 0
    """The most tokens in a request."""
    starting: bool = False
    refusal: str | None = None
    """Why it will take no sync."""

    @property
    def is_fit(self) -> bool:
        """Whether anything may be generated from these weights."""
        return not self.torn and self.failed_check is None


class Decoded(msgspec.Struct, frozen=True):
    """Tokens, each with its log-probability. None stands for NaN, which JSON lacks."""

    tokens: list[int]
    scores: list[float | None]


class Answer(msgspec.Struct, frozen=True, omit_defaults=True):
    """The answer to any call."""

    status: Status
    error: tuple[str, str] | None = None
    """The class and message of what the call raised."""
    model: served.ServedModel | None = None
    readings: list[Reading] = []
    of_base: base.BaseAnswer | None = None
    obstacle: str | None = None
    """Why the server takes no adapter of a probe's shapes."""
    silent: list[str] = []
    """A probe's layers that text does not pass through."""
    decoded: Decoded | None = None
    pause_seconds: float | None = None
    drain_seconds: float = 0.0
    """The part of the pause that went to waiting for running requests."""

    @classmethod
    def failed(cls, error: BaseException, status: Status | None = None) -> "Answer":
        return cls(status or Status(), (type(error).__name__, str(error)))

    def checked(self, url: str) -> "Answer":
        """Raise what the server at `url` reported."""
        if self.error is None:
            return self
        name, message = self.error
        kind = vars(errors).get(name)
        if isinstance(kind, type) and issubclass(kind, CrosscardError):
            raise kind(printable(f"{url}: {message}"))
        raise CrosscardError(printable(f"{url}: {name}: {message}"))


class Join(Message, frozen=True):
    """An agent introduces itself."""

    agent: str
    version: Version | None


class Expect(Message, frozen=True):
    """The version that an agent must hold before it serves, if any."""

    version: Version | None
    coming: bool = False
    """Whether the trainer can send it again."""


class Soon(Message, frozen=True):
    """A sync is about to begin. It needs no answer."""


class Ask(Message, frozen=True):
    """A trainer's call to an agent."""

    call: LinkCall


class Reply(Message, frozen=True):
    """The agent's answer."""

    answer: Answer


def _chained(parts: Sequence[Any]) -> Any:
    return type(parts[0])(chain.from_iterable(parts))


def _unless_empty(join: Callable[[list[Any]], Any]) -> Callable[[Sequence[Any]], Any]:
    return lambda parts: join(given) if (given := [each for each in parts if each is not None]) else None


_JOINS: dict[str, Callable[[Sequence[Any]], Any]] = {
    "status": lambda parts: _joined(parts),
    "workers": sum,
    "asleep": lambda parts: tuple(sorted(set(_chained(parts)))),
    "version": lambda parts: parts[0] if len(set(parts)) == 1 else None,
    "trainer": all,
    "model": served.merged,
    "of_base": _unless_empty(base.joined),
    "pause_seconds": _unless_empty(max),
    "drain_seconds": max,
    **dict.fromkeys(("agents", "readings", "silent"), _chained),
}


def joined(answers: Sequence[Answer]) -> Answer:
    """One answer for several workers or engines. A field with no rule takes the first value that is set."""
    answer: Answer = _joined(answers)
    return answer


def _joined(parts: Sequence[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    columns = zip(parts[0].__struct_fields__, zip(*map(msgspec.structs.astuple, parts), strict=True), strict=True)
    return replace(parts[0], **{name: _JOINS.get(name, _first_set)(values) for name, values in columns})


def _first_set(values: Sequence[Any]) -> Any:
    return next(filter(None, values), values[0])
