"""Adds crosscard's figures to a server's `/metrics`."""

from collections.abc import Awaitable, Callable, Mapping

from crosscard.errors import CrosscardError
from crosscard.server import asgi

_GAUGES = {
    "version": "The number of the version that the server holds.",
    "trainer_connected": "Whether a trainer is connected.",
    "behind": "Whether the trainer has a version that the server lacks.",
    "requests_holding": "Requests that are waiting for a version.",
}
_COUNTERS = {
    "syncs": "Versions committed.",
    "sync_seconds": "Time that workers spent writing and verifying versions.",
    "pause_seconds": "Time that the server stood still for syncs.",
    "bytes": "Bytes that each worker was sent.",
    "failed_checks": "Versions that failed their trainer's check.",
    "held_requests": "Requests that have had to wait for a version.",
    "refused_requests": "Requests refused over a version.",
}

Figures = Callable[[], Awaitable[tuple[Mapping[str, float], Mapping[str, float]]]]


async def serve(request: asgi.Request, app: asgi.App, figures: Figures) -> None:
    """`figures` gives the gauges and the counters."""
    try:
        gauges, counters = await figures()
    except CrosscardError:  # the engine has died
        return await request.pass_to(app)
    rows = [(name, "gauge", text, gauges[name]) for name, text in _GAUGES.items() if name in gauges]
    rows += [(f"{name}_total", "counter", text, counters.get(name, 0)) for name, text in _COUNTERS.items()]
    lines = "".join(
        f"# HELP crosscard_{name} {text}\n# TYPE crosscard_{name} {kind}\ncrosscard_{name} {value + 0}\n"
        for name, kind, text, value in rows
    )
    # Without it the server answers in Prometheus's text format, which these lines are in.
    request.scope["headers"] = [each for each in request.scope["headers"] if each[0] != b"accept"]
    await request.rewriting(app, lambda theirs: lines.encode() + theirs)
