"""Keys and certificates that nobody has to make or copy. Both ends of a connection hold one, and trust it alone."""

import datetime
import functools
import hashlib
import os
import secrets
import ssl

from crosscard.link.descriptors import need_descriptors
from crosscard.link.tls import make_context

# Part of the protocol. The cost, 32 MiB and a tenth of a second, is also that of each guess at a token.
_SCRYPT = {"n": 1 << 15, "r": 8, "p": 1, "maxmem": 64 << 20, "dklen": 32}
_SALT = b"crosscard: the key of a token"


@functools.lru_cache(maxsize=16)
def context_of(token: str, server_side: bool) -> ssl.SSLContext:
    """A context that proves `token`, and admits only a peer that proves it too."""
    need_descriptors(2)  # without them, an import or OpenSSL would fail for some other reason
    return make_context(_identity(hashlib.scrypt(os.fsencode(token), salt=_SALT, **_SCRYPT)), server_side)


def random_identity() -> str:
    return _identity(secrets.token_bytes(32))


def _identity(seed: bytes) -> str:
    """A key and its certificate, as PEM. Ed25519 signs without chance, so one seed always gives the same bytes."""
    # A sync on a socket path never comes here, and need not load the library.
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "crosscard")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(1)
        .not_valid_before(datetime.datetime(1970, 1, 1))  # the hosts' clocks need not agree
        .not_valid_after(datetime.datetime(9999, 12, 31))
        .sign(key, None)
    )
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return (certificate.public_bytes(Encoding.PEM) + secret).decode()
