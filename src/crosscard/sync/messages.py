"""The messages between a sender and a receiver, in the order a connection uses them."""

from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec

from crosscard.link.messages import Message
from crosscard.sync.format.coding import Coding
from crosscard.sync.format.manifest import MAX_DIMS, MAX_TENSORS, TensorSpec
from crosscard.sync.report import Report, Verified

TransportName = Literal["shm", "tls", "xccl", "nccl", "gloo"]
Count = Annotated[int, msgspec.Meta(ge=0)]
Row = tuple[str, str, Annotated[tuple[int, ...], msgspec.Meta(max_length=MAX_DIMS)], str | None]
"""A `TensorSpec`, with its dtype by name."""
Rows = Annotated[list[Row], msgspec.Meta(max_length=MAX_TENSORS)]
MAX_PEAKS = 256
LaneKey = tuple[bytes, Annotated[str, msgspec.Meta(max_length=1024)]]
"""The ticket and the identity of one connection of `tls`."""


def rows_of(manifest: Iterable[TensorSpec]) -> list[Row]:
    return [(name, str(dtype), tuple(shape), tied_to) for name, dtype, shape, tied_to in manifest]


class Location(msgspec.Struct, frozen=True):
    """Where a process runs, and which cards it uses and sees."""

    pid: int
    host: str
    device: str
    card: str | None
    visible: tuple[str, ...]
    mask: str
    nccl_host: str | None = None


class Hello(Message, frozen=True):
    """A receiver says where it runs, which replica it is part of, and the tensors it expects, if it knows them."""

    location: Location
    replica: str | None
    manifest: Rows | None


class Welcome(Message, frozen=True):
    """For `shm`, the ring's descriptor travels with it; it names the lanes of `tls`, or a collective's store."""

    transport: TransportName
    host: str = ""
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 0
    prefix: str = ""
    lanes: Annotated[tuple[LaneKey, ...], msgspec.Meta(max_length=64)] = ()


class Linked(Message, frozen=True):
    """The known pattern reached the receiver, by this path and at this speed."""

    path: str
    bytes_per_second: Annotated[float, msgspec.Meta(gt=0)]


class Offer(Message, frozen=True):
    """The sender's manifest, and the codings that its image has now."""

    manifest: Rows
    codings: tuple[Coding, ...] = ()
    fixed: bool = False
    """No other coding may be asked for, as the last version is to be sent again."""


class Accept(Message, frozen=True):
    """The offered tensors that a receiver has a place for, each with the dtype it wants."""

    dtypes: Annotated[dict[str, str], msgspec.Meta(max_length=MAX_TENSORS)]
    coding: Coding | None = None
    """For those that it wants as codes."""


class Entries(Message, frozen=True):
    """The image that the sender laid out from every receiver's `Accept`."""

    entries: Annotated[list[Row], msgspec.Meta(max_length=4 * MAX_TENSORS)]  # a tensor has one for each dtype
    codings: tuple[Coding, ...] = ()


class Prepared(Message, frozen=True):
    """The receiver can take versions of that image."""


class Stage(Message, frozen=True):
    """A version is coming, whose first frames are to be kept and not yet written. `End` follows them."""

    checksum: bool


class Room(Message, frozen=True):
    """The receiver can keep this many bytes of frames."""

    size: Count


class Staged(Message, frozen=True):
    """The receiver holds those frames. It says `Ready` once it may write, and the version goes on as after `Begin`."""


class Begin(Message, frozen=True):
    """A version is coming."""

    checksum: bool


class Ready(Message, frozen=True):
    """The receiver can take it now."""


class Frame(Message, frozen=True):
    """A slot holds `blocks` blocks of the image from block `first`, in `size` bytes."""

    slot: Count
    kind: Literal["dense", "delta", "xor"]
    """`xor` is a delta whose values are XORed with the old ones, so that they pack well."""
    first: Count
    blocks: Count
    size: Count
    packed: Count = 0
    """The size that travels, if the payload is packed."""


class Tabulate(Message, frozen=True):
    """Between frames, the sender needs the tables of these peaks, each the word of a positive float."""

    peaks: Annotated[
        list[Annotated[int, msgspec.Meta(ge=0, le=0x7FFF)]], msgspec.Meta(min_length=1, max_length=MAX_PEAKS)
    ]


class Tabulated(Message, frozen=True):
    """For each peak, 65,536 codes and a float32 scale."""

    codes: bytes
    scales: bytes


class Release(Message, frozen=True):
    """The receiver is done with a slot."""

    slot: Count


class End(Message, frozen=True):
    """The last frame of the version, of its staged part, or of a repair, has been sent."""


class Holding(msgspec.Struct, frozen=True):
    """What a receiver holds, and how it can be written."""

    regions: list[tuple[Count, Count, tuple[int, ...]]]
    """The entry, size and footprint of each region."""
    verified: Verified
    dense_reason: str | None
    aliased: bool
    fallback: dict[str, str] = {}
    """The tensors that it loads in groups, each with the reason."""
    whole: list[list[int]] = []
    """Sets of entries that it cannot patch. Each set must come in dense frames, all of it or none."""


class Sums(Message, frozen=True):
    """The receiver's checksums, and the seconds that its stages took."""

    totals: bytes
    """One uint64 for each region."""
    stages: dict[str, float]
    holding: Holding | None
    """Sent when it has changed."""
    reloaded: tuple[str, ...] = ()
    """The tensors of the groups that it has loaded for this version."""
    has_coding: bool = False
    """It would ask for a coding, which it has just proved, if the manifest were offered again."""


class Commit(Message, frozen=True):
    """Every receiver holds the version."""

    report: Report
