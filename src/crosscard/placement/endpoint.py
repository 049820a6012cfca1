"""Where a server listens: its URL, whether its port is free, and whether it is healthy."""

import errno
import ipaddress
import socket
from urllib.parse import urlsplit

import msgspec

from crosscard.errors import UsageError

LOOPBACK = "127.0.0.1"
_HEALTH_SECONDS = 2  # SGLang, behind a script that hides it from us, takes over 1 s to answer /health
_WILDCARDS = {"": LOOPBACK, "0.0.0.0": LOOPBACK, "::": "::1"}


class HttpEndpoint(msgspec.Struct, frozen=True):
    """The host that a server binds, its port, and the route that says when it is ready."""

    host: str
    port: int
    tls: bool = False
    health: str = "/health"
    any_program: bool = False
    """It may refuse the request in any way, so only an error of its own means that it is not ready."""

    @classmethod
    def from_url(cls, url: str) -> "HttpEndpoint":
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme in ("http", "https") and parts.hostname and parts.path in ("", "/", "/v1", "/v1/"):
                tls = parts.scheme == "https"
                return cls(parts.hostname, parts.port or (443 if tls else 80), tls)
        except ValueError:
            pass
        raise UsageError(f"{url!r} is not a server's URL. Write it like http://127.0.0.1:8000.")

    @property
    def client_host(self) -> str:
        return _WILDCARDS.get(self.host, self.host)

    @property
    def url(self) -> str:
        host = f"[{self.client_host}]" if ":" in self.client_host else self.client_host
        return f"{'https' if self.tls else 'http'}://{host}:{self.port}"

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def claim(self) -> socket.socket:
        """Refuse a busy port. Other runs are refused it too, for as long as the returned socket is open.

        vLLM listens only once its model has loaded, and until then the port looks free to a second run. The claim
        is a name in the abstract namespace, which goes with its process.
        """
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0crosscard-port-{self.port}")
            with socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as vLLM does
                trial.bind((self.host, self.port))
        except OSError as error:
            claim.close()
            if error.errno == errno.EADDRINUSE:
                raise UsageError(
                    f"Port {self.port} on {self.host} is in use. Stop what holds it "
                    f"(ss -ltnp 'sport = :{self.port}' names it), or give the server another --port."
                ) from None
            raise UsageError(
                f"The server cannot listen on {self.host}, port {self.port}: {error.strerror}. "
                "Check its --host and --port."
            ) from None
        return claim

    def healthy(self) -> bool:
        """Ask once, through no proxy. A server that has no such route counts once it answers."""
        from crosscard.http_client import request  # a plan needs no HTTP library

        try:
            # We send nothing and use only the status, and the certificate is seldom made out to loopback.
            status = request("GET", self.url + self.health, timeout=_HEALTH_SECONDS, verify=False).status
        except OSError:
            return False
        return status in (200, 404) or (self.any_program and (status < 500 or status == 501))
