"""A server's API key. No message here, or anywhere else, shows one."""

import os

from crosscard.errors import UsageError


def api_key(given: str | None, variable: str) -> str | None:
    """The key that was given, or else the one in the environment's `variable`."""
    if given is not None and not isinstance(given, str):
        raise UsageError(f"api_key is a {type(given).__name__}. Give a string, or set {variable}.")
    key = (os.environ.get(variable, "") if given is None else given).strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(
            f"{variable if given is None else 'api_key'} holds a line break or a character outside ASCII, which no "
            "request can carry. Give the key alone."
        )
    return key or None


def refused(url: str, key: str | None, variable: str) -> UsageError:
    problem = "refused the API key" if key else "needs an API key"
    return UsageError(f"The server at {url} {problem}. Set {variable} to the server's key, or pass it as api_key.")
