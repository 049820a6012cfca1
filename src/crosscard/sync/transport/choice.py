"""Picks the transport for one receiver, and refuses a collective that could hang."""

import os

from crosscard.errors import UsageError
from crosscard.link.channel import Channel
from crosscard.sync.device import Device
from crosscard.sync.messages import Location, TransportName
from crosscard.sync.transport.collective import CollectiveTransport
from crosscard.sync.transport.interface import Transport
from crosscard.sync.transport.shm import ShmTransport
from crosscard.sync.transport.tls import TlsTransport
from crosscard.text import printable

_COLLECTIVES: dict[str, TransportName] = {"xpu": "xccl", "cuda": "nccl"}
_OVERRIDE = "CROSSCARD_ALLOW_HIDDEN_PEERS"


def choose_transport(asked: TransportName | None, sender: Location, receiver: Location, local: bool) -> TransportName:
    """`asked` is None for `auto`. `local` says whether the receiver can be handed the ring."""
    if asked is None:  # never a collective, whose ports are open to anyone
        return "shm" if local else "tls"
    if objection := _objection(asked, sender, receiver, local):
        raise UsageError(printable(objection))
    return asked


def make_transport(name: TransportName, channel: Channel, device: Device) -> Transport:
    if name == "tls":
        return TlsTransport(channel)
    return ShmTransport(channel) if name == "shm" else CollectiveTransport(name, channel, device)


def _objection(transport: TransportName, sender: Location, receiver: Location, local: bool) -> str | None:
    if transport in ("tls", "gloo"):
        return None
    if transport == "shm":
        return None if local else f"shm cannot reach process {receiver.pid} across a network. Use transport 'auto'."
    if any(_COLLECTIVES.get(location.device) != transport for location in (sender, receiver)):
        return (
            f"{transport} cannot join weights on {sender.device} (the sender) and {receiver.device} "
            f"(the receiver, process {receiver.pid}). Use transport 'auto'."
        )
    if sender.host != receiver.host:
        return None
    if sender.card == receiver.card and (transport == "xccl" or sender.nccl_host == receiver.nccl_host):
        return f"{transport} needs two cards, and both sides use {sender.card}. Give each its own, or use 'shm'."
    if transport == "xccl" and os.environ.get(_OVERRIDE) != "1":
        for role, own, other in (("sender", sender, receiver), ("receiver", receiver, sender)):
            if other.card not in own.visible:
                return (
                    f"xccl could hang: the {role} (process {own.pid}, {own.mask or 'no mask set'}) cannot see its "
                    f"peer's card {other.card}. Use transport 'shm', or show both processes both cards "
                    f"(`crosscard run --layout index`). To try it anyway, set {_OVERRIDE}=1 for the sender."
                )
    return None
