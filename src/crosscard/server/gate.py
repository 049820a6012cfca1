"""What stands between a server's HTTP routes and its engines: the hold on a server that is behind, and the stamps."""

import asyncio
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from crosscard.errors import CrosscardError, UsageError
from crosscard.protocol import MIN_VERSION, Answer, Call, Decoded, Generate, Look, OpenCall, Status
from crosscard.server import asgi, metrics, stamps

HOLD_SECONDS = 300.0
_LOOK_SECONDS = 0.02
_GATHER_SECONDS = 0.02
_GENERATING = re.compile(
    r"/(v1/(?!crosscard$|(un)?load_lora_adapter$|(de)?tokenize$|.*/(cancel|render|count_tokens)$)|v2/|cohere/|api/"
    r"|(inference/v1/|vertex_)?generate$|invocations$|pooling$|classify$|score$|rerank$|encode$)"
)


class FrontEnd(ABC):
    """A server's HTTP process, or the Ray actor in its place."""

    stamps_itself = False
    """Whether it knows `return_weight_versions`."""

    async def answer(self, request: object) -> Answer:
        """For an `OpenCall`, as JSON gives it. It never raises."""
        try:
            call = msgspec.convert(request, OpenCall)
        except msgspec.ValidationError as error:
            why = f"Refused a call: {error!s:.200}. Workers connect to their own CROSSCARD_ADDRESS alone."
            return Answer.failed(UsageError(why))
        try:
            if isinstance(call, Generate):
                return Answer(Status(), decoded=await self.generate(call))
            answer = await self.ask_agents(call)
            return replace(answer, status=self.describe(answer.status))
        except Exception as error:
            return Answer.failed(error)

    @abstractmethod
    async def ask_agents(self, call: Call) -> Answer:
        """Their answers, joined."""

    @abstractmethod
    def describe(self, status: Status) -> Status:
        """`status`, with the front end's part."""

    @abstractmethod
    async def generate(self, call: Generate) -> Decoded: ...

    def is_own(self, request: asgi.Request) -> bool:
        """Whether the server makes this request of itself, and must not be kept waiting."""
        return False


class Gate:
    """Lets a request generate only from the version that its trainer has sent."""

    def __init__(self, front_end: FrontEnd) -> None:
        self._front_end = front_end
        self._held = self._asked = 0
        self._looking = asyncio.Lock()
        self._next_look: asyncio.Future[Answer] | None = None
        self._totals = {"held_requests": 0.0, "refused_requests": 0.0}

    async def serve(self, request: asgi.Request, app: asgi.App) -> None:
        if request.path == "/metrics":
            await metrics.serve(request, app, self._figures)
        elif request.method != "POST" or not _GENERATING.match(request.path):
            await request.pass_to(app)
        elif refusal := await self._refusal(request):
            self._totals["refused_requests"] += 1
            await request.refuse(*refusal)
        elif self._front_end.stamps_itself:
            await request.pass_to(app)
        else:
            await stamps.serve(request, app)

    async def _refusal(self, request: asgi.Request) -> tuple[int, str] | None:
        least = request.header(MIN_VERSION)
        if least is not None and not re.fullmatch(r"[0-9]{1,19}", least):
            return 400, f"{MIN_VERSION} is {least!r:.40}. Give the number of a version."
        try:
            status = await self._look()
            if _must_wait(status):
                if self._front_end.is_own(request):
                    return None
                status = await self._hold(status)
        except CrosscardError as error:
            return 503, str(error)
        held = "no version" if status.version is None else f"version {status.version.number}"
        if not status.is_fit:
            return 503, "The server answers nothing, as a sync failed after its first write, or its check. Sync again."
        if status.behind:
            return 503, f"The server holds {held}, which is not its trainer's last. Sync again."
        if least is not None and (status.version is None or status.version.number < int(least)):
            return 409, f"The request needs version {least} or later, and the server holds {held}. Sync again."
        return None

    async def _hold(self, status: Status) -> Status:
        deadline = time.monotonic() + HOLD_SECONDS
        self._held += 1
        self._totals["held_requests"] += 1
        try:
            while _must_wait(status) and time.monotonic() < deadline:
                await asyncio.sleep(_LOOK_SECONDS * (1 + self._held / 16))
                status = await self._look()
        finally:
            self._held -= 1
        return status

    async def _look(self) -> Status:
        """A look that begins after this call. The requests of a burst share one, as each look interrupts the engine."""
        self._asked += 1
        if self._next_look is None:
            self._next_look = asyncio.ensure_future(self._look_in_turn())
        return (await asyncio.shield(self._next_look)).checked("The engine").status

    async def _look_in_turn(self) -> Answer:
        async with self._looking:
            # A burst that is split reaches the engine in parts, and each part costs it a slow step.
            seen, deadline = 0, time.monotonic() + _GATHER_SECONDS
            while seen != self._asked and time.monotonic() < deadline:
                seen = self._asked
                await asyncio.sleep(0)  # in which the server reads its sockets
                await asyncio.sleep(0)  # and in which their requests come here
            self._next_look = None
            return await self._front_end.ask_agents(Look())

    async def _figures(self) -> tuple[Mapping[str, float], Mapping[str, float]]:
        status = await self._look()
        now = {"trainer_connected": status.trainer, "behind": status.behind, "requests_holding": self._held}
        version = {} if status.version is None else {"version": status.version.number}
        return version | now, status.totals | self._totals


def _must_wait(status: Status) -> bool:
    """A trainer that cannot send its version again may itself be waiting for this request."""
    return not status.is_fit or (status.behind and not status.stranded)
