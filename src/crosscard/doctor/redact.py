"""Takes user names, host names, addresses and secrets out of text that is meant to be posted."""

import contextlib
import ipaddress
import os
import pwd
import re
import socket
from collections.abc import Callable, Mapping

from crosscard.redaction import Secrets

_SHAPES = (
    (r"(?<=://)[^/\s]+", "<host>"),
    (r"(/home/|/Users/|/users/)[^/\s:]+", r"\1<user>"),
    (r"[\w.+-]{1,64}@[\w-]+(\.[\w-]+)*", "<user>@<host>"),
)
_ADDRESS = re.compile(r"(?<![\w.])(?!127\.)(?:[0-9]{1,3}\.){3}[0-9]{1,3}(?!\w|\.[0-9])")
# Global, private and link-local ranges alone, which no slice, C++ name or PCI address resembles.
_ADDRESS_6 = re.compile(r"(?<![^\W_])[23f][0-9a-f]{3}(?::[0-9a-f]{0,4}){1,6}:[0-9a-f]{1,4}(?!\w)", re.IGNORECASE)


def redactor(env: Mapping[str, str]) -> Callable[[str], str]:
    host = socket.gethostname()
    names = dict.fromkeys((host, host.partition(".")[0], env.get("HOSTNAME", "")), "<host>")
    names |= {env.get(variable, ""): "<user>" for variable in ("USER", "LOGNAME", "SUDO_USER")}
    with contextlib.suppress(KeyError):  # Containers often run as a user with no name.
        names[pwd.getpwuid(os.getuid()).pw_name] = "<user>"
    if len(home := env.get("HOME", "").rstrip("/")) > 1:
        names[home] = "~"
    names.pop("", None)
    known = (rf"(?<![^\W_]){re.escape(text)}(?![^\W_])" for text in sorted(names, key=len, reverse=True))
    pattern, secrets = re.compile("|".join(known)), Secrets.of((), env)

    def redact(text: str) -> str:
        text = pattern.sub(lambda match: names[match[0]], secrets.hide(text))
        for shape, replacement in _SHAPES:
            text = re.sub(shape, replacement, text)
        return text

    return redact


def without_addresses(text: str) -> str:
    """Apart from the rest, as a version such as 2021.17.1.2 or 6.6.87.2 can look like an address."""
    return _ADDRESS_6.sub(_hide_if_valid, _ADDRESS.sub("<address>", text))


def _hide_if_valid(match: re.Match[str]) -> str:
    try:
        ipaddress.IPv6Address(match[0])
    except ValueError:
        return match[0]
    return "<address>"
