"""One HTTP request, as ASGI gives it to a middleware."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

import msgspec

Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]
App = Callable[[Event, Receive, Send], Awaitable[None]]


class Request:
    def __init__(self, scope: Event, receive: Receive, send: Send) -> None:
        self.scope, self._receive, self._send = scope, receive, send
        self.method: str = scope.get("method", "")
        self.path: str = scope["path"].removeprefix(scope.get("root_path", ""))
        self._unread: list[Event] = []

    def header(self, name: str) -> str | None:
        key = name.lower().encode()
        return next((value.decode("latin-1").strip() for each, value in self.scope["headers"] if each == key), None)

    async def body(self) -> bytes:
        """The route can still read it."""
        while not self._unread or self._unread[-1].get("more_body"):
            self._unread.append(await self._receive())
        return b"".join(event.get("body", b"") for event in self._unread)

    async def pass_to(self, app: App) -> None:
        await app(self.scope, self._receive_again, self._send)

    async def rewriting(self, app: App, change: Callable[[bytes], bytes]) -> None:
        """Pass it on, and `change` a successful reply: the whole body, or each line of a stream of events."""
        start: Event = {}
        pending, streams = bytearray(), False

        async def send(event: Event) -> None:
            nonlocal start, streams
            if event["type"] == "http.response.start" and event["status"] == 200:
                headers = dict(event["headers"])
                start, streams = event, headers.get(b"content-type", b"").startswith(b"text/event-stream")
                if not streams:
                    return
            if not start or event["type"] != "http.response.body":
                return await self._send(event)
            pending.extend(event.get("body", b""))
            more = event.get("more_body", False)
            if streams:
                end = pending.rfind(b"\n") + 1 if more else len(pending)
                lines, pending[:end] = bytes(pending[:end]).split(b"\n"), b""
                await self._send({**event, "body": b"\n".join(map(change, lines))})
            elif not more:
                body = change(bytes(pending))
                kept = [each for each in start["headers"] if each[0] != b"content-length"]
                await self._send({**start, "headers": [*kept, (b"content-length", b"%d" % len(body))]})
                await self._send({**event, "body": body})

        self.scope["headers"] = [each for each in self.scope["headers"] if each[0] != b"accept-encoding"]
        await app(self.scope, self._receive_again, send)

    async def reply(self, status: int, value: object) -> None:
        body = msgspec.json.encode(value)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    async def refuse(self, status: int, message: str) -> None:
        """In the shape of OpenAI's errors."""
        await self.reply(status, {"error": {"message": message, "type": "crosscard", "param": None, "code": status}})

    async def _receive_again(self) -> Event:
        return self._unread.pop(0) if self._unread else await self._receive()
