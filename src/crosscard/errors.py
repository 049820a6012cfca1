"""The errors crosscard raises. Each message says what failed, the values seen and the next step."""

import re

_TAG = re.compile(r" \(finding: ([a-z0-9-]+)\)")


def tag(finding: str) -> str:
    """What ends an error's text, and tells `crosscard explain` its finding."""
    return f" (finding: {finding})"


def untagged(text: str) -> str:
    """For an error that is told of and got past, which `crosscard explain` must not take for a failure."""
    return _TAG.sub("", text)


class CrosscardError(Exception):
    """Base of every crosscard error."""

    finding: str = "sync-failed"
    """The id of a finding in the catalogue of `crosscard explain`."""
    weights_touched: bool = False
    """True when a sync failed after its first write, so a receiver may hold parts of two versions."""

    def __init__(self, message: object = "", *, finding: str | None = None) -> None:
        # Only text is sure to cross to another process, or into a log. An error that quotes another takes its finding.
        text = str(message)
        quoted = (id for id in _TAG.findall(text) if id != CrosscardError.finding)
        self.finding = finding or next(quoted, self.finding)
        super().__init__(untagged(text) + tag(self.finding))


class UsageError(CrosscardError, ValueError):
    """An argument, variable or environment that crosscard cannot work with."""

    finding = "bad-usage"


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
