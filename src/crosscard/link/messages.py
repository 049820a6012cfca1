"""The messages that begin and end every connection."""

import msgspec

from crosscard import errors
from crosscard.text import printable

PROTOCOL = 5

_SHARED_ERRORS = (errors.ChecksumError, errors.MismatchError, errors.ProtocolError, errors.UsageError)


class Message(msgspec.Struct, tag=True, array_like=True, frozen=True):
    """Anything sent on a channel. Its class name and the order of its fields are part of the protocol."""


class StartTls(Message, frozen=True):
    """The first words of each side on TCP. They are in clear, so that peers of different versions can say so."""


class Lane(Message, frozen=True):
    """A connection that its listener has invited, in place of `StartTls`. Whoever takes it must secure it."""

    ticket: bytes


class Admit(Message, frozen=True):
    """The listener's first message under TLS."""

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
