"""TLS 1.3 between two holders of one identity. It imports little, as each lane's reader loads it."""

import ctypes
import os
import ssl
import threading

from crosscard.errors import ProtocolError

_RECORD = 1 << 14
_MFD_CLOEXEC = 1


def make_context(identity: str, server_side: bool) -> ssl.SSLContext:
    """`identity` is a certificate and its key, as PEM. No other certificate is trusted, the system's included."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    if server_side:
        context.num_tickets = 0  # no session is resumed, so every connection proves the key
    # `ssl` reads a key only from a file, and this one never reaches a disk. conda's Python has no os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"crosscard-key", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "wb", buffering=0) as file:
        file.write(identity.encode())
        path = f"/proc/self/fd/{descriptor}"
        context.load_cert_chain(path)
        context.load_verify_locations(path)
    return context


def tampered(peer: str, reason: str) -> ProtocolError:
    return ProtocolError(
        f"Bytes between this process and {peer} were changed, lost or repeated on the way (TLS: {reason}), and were "
        "not used. Check the network between the two, and any proxy on it."
    )


class Session:
    """One end of a TLS connection, apart from its socket. One thread may seal while another opens."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, context.protocol == ssl.PROTOCOL_TLS_SERVER)
        self._lock = threading.RLock()
        self._failure: str | None = None
        self.established = False
        """The peer has proved the identity, and nothing has failed since."""

    def open(self, sealed: bytes, peer: str) -> bytes:
        """All the plain bytes that `sealed` completes. None stay inside, so the socket says when more have come."""
        parts = []
        with self._lock:
            try:
                if self._failure is None:
                    self._incoming.write(sealed)
                    if not self.established:
                        self._tls.do_handshake()
                        self.established = True
                    while part := self._tls.read(_RECORD):
                        parts.append(part)
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError as error:
                self.established, self._failure = False, reason_of(error)
        if self._failure in ("certificate verify failed", "tlsv1 alert unknown ca"):
            raise ProtocolError(
                f"{peer[:1].upper()}{peer[1:]} has another token. Set the same CROSSCARD_TOKEN on both sides."
            )
        if self._failure is not None:
            raise tampered(peer, self._failure)
        return b"".join(parts)

    def seal(self, plain: bytes = b"") -> bytes:
        """What to send: any part of the handshake or alert that is due, and `plain` once the session is established."""
        with self._lock:
            rest = memoryview(plain)
            while rest and self.established:
                rest = rest[self._tls.write(rest) :]
            return self._outgoing.read()


def reason_of(error: ssl.SSLError) -> str:
    return (getattr(error, "reason", None) or type(error).__name__).replace("_", " ").lower()
