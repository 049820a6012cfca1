"""Sync addresses, and who may use them."""

import errno
import ipaddress
import os
import random
import re
import socket
import stat
import struct
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from crosscard.errors import ProtocolError, UsageError
from crosscard.link.descriptors import need_descriptors

MAX_PATH = 107
HANDSHAKE_MESSAGE = 4096
"""The most a peer may send in one message until it has proved the token."""

# Above those of Ray's workers, and below torchrun's and the ones that Linux hands out.
_QUIET_PORTS = range(20000, 25000)
# Another scheme, or a host and port with none, would quietly become a file in the working folder.
_NO_PATH = re.compile(r"\0|^(?!tcp://).*://|^[^/]+:\d+\s*$")


@dataclass(frozen=True)
class Address:
    """Where a sender listens, and the token that its peers must prove."""

    text: str
    host: str | None = None
    """The numeric host of a TCP address; None for a Unix socket."""
    port: int = 0
    token: str = field(default="", repr=False)

    @classmethod
    def parse(cls, address: str | os.PathLike[str], token: str | None) -> "Address":
        text = os.fspath(address) if isinstance(address, os.PathLike) else address
        if not isinstance(text, str) or not text or _NO_PATH.search(text):
            raise UsageError(f"The address is {address!r}. Give a Unix socket path, or tcp://host:port.")
        token = os.environ.get("CROSSCARD_TOKEN", "") if token is None else token
        if not isinstance(token, str):
            raise UsageError(f"The token is a {type(token).__name__}. Give a string.")
        if text.startswith("tcp://"):
            return cls._parse_tcp(text, token.strip())  # a secret read from a file often ends in a newline
        path = os.path.abspath(os.path.expanduser(text))
        if (size := len(os.fsencode(path))) > MAX_PATH:
            raise UsageError(
                f"The socket path {path!r} is too long: {size} bytes, where Linux allows {MAX_PATH}. "
                "Choose a shorter one."
            )
        return cls(path)

    @classmethod
    def _parse_tcp(cls, text: str, token: str) -> "Address":
        try:
            parts = urlsplit(text)
            if not (parts.hostname and parts.port) or parts.path.strip("/") or set(text) & set("@?#"):
                raise ValueError("it needs a host and a port, and nothing more")
            host = str(socket.getaddrinfo(parts.hostname, parts.port, type=socket.SOCK_STREAM)[0][4][0])
        except (ValueError, OSError) as error:
            need_descriptors(2)  # without them, the resolver says that the name is unknown
            raise UsageError(f"Cannot use the address {text!r}: {error}. Write tcp://host:port.") from None
        number = ipaddress.ip_address(host)
        number = getattr(number, "ipv4_mapped", None) or number
        if number.is_unspecified:
            raise UsageError(f"{text!r} means every interface. Name the sender's address on the network to use.")
        if not token and not number.is_loopback:
            raise UsageError(
                f"{text!r} is on a network, which needs a shared token. "
                "Set CROSSCARD_TOKEN, or pass `token`, to the same secret on both sides."
            )
        return cls(text, host, parts.port, token)

    def refreshed(self) -> "Address":
        """With its name looked up again, as a restarted container may have moved."""
        try:
            return self if self.host is None else self._parse_tcp(self.text, self.token)
        except UsageError:
            return self

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_UNIX if self.host is None else family_of(self.host)

    @property
    def target(self) -> str | tuple[str, int]:
        return self.text if self.host is None else (self.host, self.port)


def default_address(name: str) -> str:
    """A socket in a folder that only this user can enter. Not under TMPDIR, in which two shells may differ."""
    folder = Path(f"/tmp/crosscard-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise UsageError(
            f"{folder} is not a private folder of this user ({stat.filemode(found.st_mode)}, owner {found.st_uid}). "
            "Remove it, or set CROSSCARD_ADDRESS for both the trainer and the server."
        )
    return str(folder / Path(name).name)


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def free_port(host: str) -> int:
    """For a listener that comes later. A port of the kernel's choice may by then have gone to any other socket."""
    for port in random.SystemRandom().sample(_QUIET_PORTS, 100):  # a trainer's ranks may share a seed
        try:
            socket.create_server((host, port), family=family_of(host)).close()
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return port
    raise UsageError(f"{host} has no free port from {_QUIET_PORTS[0]} to {_QUIET_PORTS[-1]}. Stop what holds them.")


def check_same_user(sock: socket.socket) -> None:
    _, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII")))
    if uid != os.geteuid():
        raise ProtocolError(
            f"A process of user {uid} and one of user {os.geteuid()} may not share a local sync. "
            "Run the sender and the receiver as the same user."
        )
