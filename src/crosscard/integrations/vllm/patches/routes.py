"""Puts crosscard's routes and its gate into vLLM's HTTP server.

The patch is of FastAPI, as vLLM's own `build_app` has moved, is imported by name, and can be in `__main__`.
"""

from collections.abc import Callable
from typing import Any

from crosscard.integrations.patching import ALL_VLLM, Patch
from crosscard.integrations.vllm.opt_in import uses_crosscard

ROUTES = Patch(
    "routes",
    "vllm",
    ("fastapi",),
    "A trainer must find the agents without development mode, and no request may pass a server that is behind.",
    ALL_VLLM,
    "refuse",
    needs=("middleware.Middleware",),
)


@ROUTES.wraps("FastAPI.build_middleware_stack")
def _build_middleware_stack(build: Callable[[], Any], app: Any) -> Any:
    from fastapi.middleware import Middleware  # type: ignore[import-not-found,unused-ignore]

    # Last is innermost: behind vLLM's own check of the key, and any middleware of the user's.
    if hasattr(app.state, "args") and not any(each.cls is _IfChosen for each in app.user_middleware):
        app.user_middleware.append(Middleware(_IfChosen))
    return build()


class _IfChosen:
    """The app has no engine yet when it is built, so its first event decides."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._serve: Any = None

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if (serve := self._serve) is None:
            client = getattr(state := scope["app"].state, "engine_client", None)
            serve = self._app
            if (config := getattr(client, "vllm_config", None)) is not None and uses_crosscard(config):
                from crosscard.integrations.vllm.routes import Routes

                serve = Routes(self._app, client, state.args)
            self._serve = serve if client is not None else None
        await serve(scope, receive, send)
