"""The messages that begin and end every connection."""

import msgspec

from crosscard import errors
from crosscard.text import printable

PROTOCOL = 3

_SHARED_ERRORS = (errors.ChecksumError, errors.MismatchError, errors.ProtocolError, errors.UsageError)


class Message(msgspec.Struct, tag=True, array_like=True, frozen=True):
    """Anything sent on a channel. Its class name and the order of its fields are part of the protocol."""


class Challenge(Message, frozen=True):
    """The sender asks a TCP peer to prove the token."""

    nonce: bytes


class Proof(Message, frozen=True):
    """The receiver signs the challenge, and sets one of its own."""

    nonce: bytes
    mac: bytes


class Admit(Message, frozen=True):
    """The sender signs the receiver's challenge."""

    mac: bytes
    local_socket: str
    """An abstract Unix socket, which a receiver on the sender's host moves to."""


class Failure(Message, frozen=True):
    """Either side gives up, and says why."""

    kind: str
    text: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        shared = (kind for kind in _SHARED_ERRORS if isinstance(error, kind))
        kind = next(shared, type(error)).__name__
        text = str(error) if isinstance(error, errors.CrosscardError) else f"{kind}: {error}"
        return cls(kind, printable(text[:2000]))

    def error(self, peer: str) -> errors.CrosscardError:
        kind = next((kind for kind in _SHARED_ERRORS if kind.__name__ == self.kind), errors.PeerLostError)
        return kind(f"{peer} gave up the sync: {printable(self.text[:4000])}")


class Goodbye(Message, frozen=True):
    """Either side leaves in good order."""
