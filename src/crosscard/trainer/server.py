"""One server, as a trainer asks things of it from outside."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import msgspec

from crosscard.errors import PeerLostError, ProtocolError
from crosscard.link.messages import PROTOCOL
from crosscard.protocol import Answer, Call, Decoded, Generate, Inspect, Status
from crosscard.redaction import Secrets

_POLL_SECONDS = 0.25


class Server(ABC):
    """Every call has a deadline, and fails with a `CrosscardError`. A subclass only carries the calls."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url, self._timeout = Secrets().hide(url), timeout
        """As it is shown, with no password."""
        self.status = Status()
        """As of `inspect`."""

    def ask(self, call: Call, timeout: float | None = None) -> Answer:
        """Make an `OpenCall`."""
        reply = self._request(call, timeout or self._timeout)
        try:
            if (theirs := reply["status"]["protocol"]) == PROTOCOL:
                return msgspec.convert(reply, Answer).checked(self.url)
        except (LookupError, TypeError, msgspec.ValidationError):
            raise ProtocolError(f"{self.url} did not answer as crosscard does. Check that it is the server.") from None
        raise ProtocolError(
            f"The server at {self.url} speaks version {theirs!r:.20} of crosscard's protocol, and this trainer "
            f"version {PROTOCOL}. Install the same crosscard in both environments."
        )

    def inspect(self) -> Status:
        self.status = self.ask(Inspect()).status
        return self.status

    def wait_until_up(self, seconds: float) -> None:
        """`inspect`, at least once, until the server answers."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                if not self.inspect().starting:
                    return
                raise PeerLostError(f"The server at {self.url} is still warming up. See its log.")
            except PeerLostError:
                if time.monotonic() + _POLL_SECONDS >= deadline:
                    raise
            time.sleep(_POLL_SECONDS)

    def score(self, tokens: Sequence[int], probe: int | None = None) -> list[float]:
        """Each token's log-probability after those before it."""
        return self._generate(Generate(list(tokens), probe=probe))[1]

    def decode(
        self, prompt: Sequence[int], count: int, seed: int, probe: int | None = None
    ) -> tuple[list[int], list[float]]:
        """Sample the next tokens, with none of the server's own defaults. Returns them and their scores."""
        return self._generate(Generate(list(prompt), count, seed, probe))

    def _generate(self, call: Generate) -> tuple[list[int], list[float]]:
        decoded = self.ask(call).decoded or Decoded([], [])
        if len(decoded.scores) != (call.count or len(call.prompt) - 1):
            raise ProtocolError(f"The server at {self.url} gave no log-probabilities for a prompt. See its log.")
        return decoded.tokens, [float("nan") if score is None else score for score in decoded.scores]

    @abstractmethod
    def _request(self, call: Call, timeout: float) -> Any:
        """The answer, as JSON gives it."""
