"""The server's side: takes frames in, and applies them to a target."""

from crosscard.sync.receiver.receiver import Receiver
from crosscard.sync.receiver.target import Target

__all__ = ["Receiver", "Target"]
