"""The server's side: takes frames in, and applies them to a target."""

from crosscard.sync.receiver.receiver import Receiver

__all__ = ["Receiver"]
