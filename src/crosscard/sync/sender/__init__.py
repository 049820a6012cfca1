"""The trainer's side: where the weights come from, what they are compared with, and who gets them."""

from crosscard.sync.sender.sender import Manifest, Sender

__all__ = ["Manifest", "Sender"]
