"""What every transport does."""

from abc import ABC, abstractmethod

from crosscard.link.listener import Listener
from crosscard.sync.device import Event
from crosscard.sync.messages import Welcome
from crosscard.sync.transport.bridge import Bridge


class Transport(ABC):
    """Carries the bytes of a slot from the sender to the same slot of one receiver. Each side has its own object.

    The channel says which slots to move, in one order on both sides, and when a slot may be used again. No call waits
    past the channel's deadline.
    """

    shares_ring = False
    """Both sides map one ring. No bytes travel, so there is no link to measure and nothing to pack."""
    on_card = False
    """Bytes go between the slots on the cards (`Bridge.buffers`), not those in host memory (`Bridge.host`)."""

    @abstractmethod
    def invite(self, bridge: Bridge, ring: int, listener: Listener) -> None:
        """Sender: send the `Welcome`, and connect. `ring` is a descriptor, and the receiver came by `listener`."""

    @abstractmethod
    def send(self, slot: int, size: int, after: Event, packed: bytes = b"") -> None:
        """Sender: start sending a slot's first `size` bytes, or `packed` in their place, once `after` is reached."""

    @abstractmethod
    def open_ring(self) -> int | None:
        """Receiver: a descriptor of the ring that frames arrive in, for the caller to close. None if none came."""

    @abstractmethod
    def join(self, bridge: Bridge, welcome: Welcome) -> None:
        """Receiver: connect. `bridge` is built on the ring from `open_ring`."""

    @abstractmethod
    def receive(self, slot: int, size: int, after: Event) -> None:
        """Receiver: start taking `size` bytes into a slot, once `after` is reached."""

    @abstractmethod
    def arrived(self, slot: int) -> bool:
        """Receiver: whether the slot has its bytes. Does not wait."""

    @abstractmethod
    def close(self) -> None:
        """Let go, without waiting for the peer. It may be called at any point, and more than once."""
