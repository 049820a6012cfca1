"""Lets Ray actors find each other for a sync."""

import secrets
from dataclasses import dataclass, field
from typing import Any

import crosscard
from crosscard.errors import UsageError


@dataclass(frozen=True)
class Rendezvous:
    """Where a trainer actor sends from. Make it in that actor, and pass it to the server actors through Ray."""

    address: str
    token: str = field(repr=False)
    node: str | None = None
    """The only Ray node that can reach `address`, or None when all can."""

    @classmethod
    def here(cls, *, network: bool = False) -> "Rendezvous":
        """A free port on this node, and a new token. Only with `network` can actors on other nodes reach it."""
        from crosscard.link.address import free_port

        node = _this_node()
        host = _ray().util.get_node_ip_address() if network else "127.0.0.1"
        port = free_port(host)
        address = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
        return cls(address, secrets.token_hex(32), None if network else node)

    def sender(self, **options: Any) -> "crosscard.Sender":
        """A `Sender` at this rendezvous, with any of its options."""
        self._check_node()
        return crosscard.Sender(self.address, token=self.token, **options)

    def receiver(self, weights: Any, **options: Any) -> "crosscard.Receiver":
        """A `Receiver` that updates `weights` from this rendezvous, with any of its options."""
        self._check_node()
        return crosscard.Receiver(self.address, weights, token=self.token, **options)

    def _check_node(self) -> None:
        if self.node is not None and (node := _this_node()) != self.node:
            raise UsageError(
                f"This actor is on Ray node {node[:8]}, and the rendezvous is private to node {self.node[:8]}. "
                "Make it with Rendezvous.here(network=True), or put the actors in one STRICT_PACK placement group."
            )


Endpoint = Rendezvous


def _this_node() -> str:
    # Asking for the context would start a cluster where there is none.
    if not _ray().is_initialized():
        raise UsageError("Ray is not running in this process. Use Rendezvous inside an actor, or after ray.init().")
    return str(_ray().get_runtime_context().get_node_id())


def _ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise UsageError("Ray is not installed. Install the extra: pip install 'crosscard[ray]'") from error
    return ray
