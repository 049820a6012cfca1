"""`return_weight_versions`, for servers that lack it: each choice says which version made which of its tokens."""

from collections import defaultdict
from contextvars import ContextVar
from typing import Any, TypedDict

import msgspec

from crosscard.server import asgi

FIELD = "return_weight_versions"
_EVENT = b"data: "


class Span(TypedDict):
    version: str
    start: int
    end: int


class _Wish(msgspec.Struct):
    return_weight_versions: bool = False


_WISH = msgspec.json.Decoder(_Wish)
_REPLY = msgspec.json.Decoder(dict[str, msgspec.Raw])
_CHOICES = msgspec.json.Decoder(list[dict[str, msgspec.Raw]])


class Stamps:
    """The spans of one HTTP request, by choice. The server's integration fills them in as tokens come."""

    def __init__(self) -> None:
        self.spans: dict[int, list[Span]] = defaultdict(list)
        self._choices = 0

    def reserve(self, choices: int) -> int:
        """The index of the first of the next prompt's choices."""
        self._choices += choices
        return self._choices - choices

    def extend(self, choice: int, version: str, tokens: int) -> None:
        spans = self.spans[choice]
        if not spans or spans[-1]["version"] != version:
            start = spans[-1]["end"] if spans else 0
            spans.append(Span(version=version, start=start, end=start))
        spans[-1]["end"] += tokens

    def stamp(self, text: bytes) -> bytes:
        """A reply, or a line of a stream. What is not a choice's own is not even parsed, as it can be megabytes."""
        prefix = _EVENT if text.startswith(_EVENT) else b""
        try:
            reply: dict[str, Any] = _REPLY.decode(text[len(prefix) :])
            choices: list[dict[str, Any]] = _CHOICES.decode(reply["choices"])
        except (msgspec.MsgspecError, KeyError):
            return text
        for choice in choices:
            ended = not prefix or bytes(choice.get("finish_reason", b"null")) != b"null"
            choice["weight_versions"] = self.spans[int(bytes(choice["index"]))] if ended else None
        return prefix + msgspec.json.encode(reply | {"choices": choices})


wanted: ContextVar[Stamps | None] = ContextVar("crosscard_stamps", default=None)
"""Set while a route serves a request that asks for stamps."""


async def serve(request: asgi.Request, app: asgi.App) -> None:
    if not _asks(await request.body()):
        return await request.pass_to(app)
    token = wanted.set(stamps := Stamps())
    try:
        await request.rewriting(app, stamps.stamp)
    finally:
        wanted.reset(token)


def _asks(body: bytes) -> bool:
    try:
        return FIELD.encode() in body and _WISH.decode(body).return_weight_versions
    except msgspec.MsgspecError:  # which the route will say
        return False
