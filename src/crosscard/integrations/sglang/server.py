"""Controls one SGLang server, through its route for plugins."""

import math
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import msgspec

from crosscard.errors import PeerLostError, ProtocolError, UsageError
from crosscard.integrations.sglang import HANDLER
from crosscard.integrations.sglang.control import CONTROL_VERSION, Answer, Call, Status
from crosscard.policy.served import ServedModel, merged
from crosscard.protocol import Connect, Cue, Decoded, PauseMode, fallback_of, reported_error
from crosscard.sync.messages import Resumed
from crosscard.trainer.http_api import ErrorReply, HttpApi

KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"
_POLL_SECONDS = 0.25


class _Api(HttpApi):
    def _watching(self, waiting: socket.socket) -> AbstractContextManager[None]:  # type: ignore[override]
        """SGLang's /health generates, and fails during a pause. Nor is it needed: a dead scheduler ends the server."""
        return nullcontext()


class SGLangControl:
    """The `ServerControl` of an SGLang server."""

    commits_by_socket = False

    def __init__(self, url: str, timeout: float, api_key: str | None = None) -> None:
        self.url = url
        self._api = _Api(url, timeout, "SGLang 1.0.1 or later", "--admin-api-key", api_key, KEY_VARIABLE)
        self._timeout = timeout
        self.workers = self.context = 0
        self.status: Status
        """The first worker's answer when the server was last inspected."""
        self.model_name = ""

    def wait_until_healthy(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            try:
                if not self._call(Call("ping")).starting:
                    return
                raise PeerLostError(f"The server at {self.url} is still warming up. See its log.")
            except PeerLostError:
                if time.monotonic() + _POLL_SECONDS >= deadline:
                    raise
            time.sleep(_POLL_SECONDS)

    def inspect(self, pause: PauseMode | None = None) -> None:
        answer = self._call(Call("status"))
        self.status, self.workers, self.model_name = answer.workers[0], len(answer.workers), answer.model_name
        self.context = answer.context

    def prepare(self, request: Connect, timeout: float) -> ServedModel | None:
        answer = self._call(Call("prepare", connect=msgspec.to_builtins(request)), timeout)
        return merged([status.model for status in answer.workers])

    def policy_name(self) -> None:
        return None

    def score(self, tokens: Sequence[int], adapter: str | None) -> list[float]:
        return _scores(self._call(Call("score", tokens=list(tokens))))

    def decode(self, prompt: Sequence[int], count: int, adapter: str | None, seed: int) -> Decoded:
        answer = self._call(Call("decode", tokens=list(prompt), count=count))
        return Decoded(answer.tokens, _scores(answer))

    def halt(self, why: str) -> None:
        self._call(Call("halt", why=why, seconds=self._timeout))

    def is_paused(self) -> bool:
        return self._call(Call("ping")).paused

    def probe(self) -> None:
        self._call(Call("status"))

    def commit(self, pause: PauseMode | None, cue: Cue, timeout: float) -> Resumed | None:
        commit = Call("commit", pause=pause, seconds=self._timeout)
        answer = self._call(lambda: commit if cue.wait() else Call("ping"), timeout)
        if not answer.workers:
            return None
        return Resumed(answer.pause_seconds, answer.drain_seconds, fallback_of(answer.workers))

    def restore(self, timeout: float) -> None:
        self._call(Call("restore"), timeout)

    def _call(self, call: Call | Callable[[], Call], timeout: float | None = None) -> Answer:
        """A function as `call` gives it late, on a request that is already open."""

        def body() -> dict[str, object]:
            return {"handler": HANDLER, "payload": call() if callable(call) else call}

        try:
            reply = self._api.request("POST", "/plugin_weight_update", body if callable(call) else body(), timeout)
        except ErrorReply as error:
            raise self._explained(error) from None
        try:
            fields = msgspec.json.decode(reply["message"], type=dict)
        except (LookupError, TypeError, msgspec.MsgspecError):
            raise ProtocolError(f"{self.url} did not answer as crosscard's plugin. Check that it is SGLang.") from None
        if (theirs := fields.get("control_version")) != CONTROL_VERSION:
            raise ProtocolError(
                f"The server at {self.url} speaks version {theirs!r:.20} of crosscard's control protocol, and this "
                f"trainer version {CONTROL_VERSION}. Install the same crosscard in both environments."
            )
        answer = msgspec.convert(fields, Answer)
        for failure in filter(None, (answer.error, *(status.error for status in answer.workers))):
            raise reported_error(self.url, *failure)
        return answer

    def _explained(self, error: ErrorReply) -> Exception:
        if error.status == 403:
            return UsageError(
                f"The server at {self.url} has no admin key, and SGLang takes no weights without one. Set "
                f"{KEY_VARIABLE} to the same secret for the server and the trainer."
            )
        if "begin_weight_update()" in str(error) or "no weight-update handler" in str(error):  # SGLang's own answers
            return UsageError(
                f"The server at {self.url} has not loaded crosscard's plugin. Install crosscard beside SGLang, name it "
                "in SGLANG_PLUGINS if that is set, and leave SGLANG_RUST_SERVER unset."
            )
        return error


def _scores(answer: Answer) -> list[float]:
    return [math.nan if score is None else score for score in answer.scores]
