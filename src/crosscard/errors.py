"""The errors crosscard raises. Each message says what failed, the values seen and the next step."""


class CrosscardError(Exception):
    """Base of every crosscard error."""

    weights_touched: bool = False
    """True when a sync failed after its first write, so a receiver may hold parts of two versions."""


class UsageError(CrosscardError, ValueError):
    """An argument, variable or environment that crosscard cannot work with."""


class MismatchError(CrosscardError):
    """The sender's tensors do not fit a receiver's names, shapes or dtypes."""


class DeadlineError(CrosscardError, TimeoutError):
    """A wait reached its deadline."""


class PeerLostError(CrosscardError, ConnectionError):
    """The other side went away, or gave up the sync."""


class ProtocolError(CrosscardError):
    """A peer was refused, or sent something that the protocol does not allow."""


class ChecksumError(CrosscardError):
    """A receiver's weights differ from the sender's, and could not be repaired."""


class ResourceError(CrosscardError):
    """The host or a card lacks the memory for a sync, or the process the file descriptors."""
