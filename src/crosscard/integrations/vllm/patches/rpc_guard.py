"""Closes vLLM's own worker methods to HTTP callers, on servers that use crosscard.

A sync needs vLLM's development routes. One of them, `/collective_rpc`, calls any method of a worker, among them those
that load weights from a path or a hub of the caller's choosing.
"""

import os
from types import ModuleType
from typing import Any

from crosscard.integrations import patching
from crosscard.integrations.vllm.opt_in import extension_methods, uses_crosscard

_OURS = (
    "crosscard_status",
    "crosscard_prepare",
    "crosscard_update",
    "crosscard_commit",
    "crosscard_restore",
    "crosscard_read_back",
    "crosscard_probe",
    "crosscard_read_base",
    "crosscard_condemn",
)
_OVERRIDE = "CROSSCARD_ALLOW_WORKER_RPC"


def install() -> None:
    if os.environ.get(_OVERRIDE) == "1":
        patching.skip("rpc-guard")
    else:
        patching.apply("rpc-guard", _patch)


def _patch(router: ModuleType) -> None:
    engine_of = router.engine_client
    vars(router)["engine_client"] = lambda request: _GuardedEngine(engine_of(request))


class _GuardedEngine:
    """The engine as that one route sees it. vLLM's other routes call workers as before."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def collective_rpc(self, method: object, **call: Any) -> Any:
        from fastapi import HTTPException  # type: ignore[import-not-found,unused-ignore]

        if not _allowed(method, self._engine.vllm_config):
            raise HTTPException(
                403,
                f"crosscard refuses the worker method {method!r:.80}, as vLLM's own can load weights from anywhere. "
                f"To allow them, start the server with {_OVERRIDE}=1.",
            )
        return await self._engine.collective_rpc(method=method, **call)


def _allowed(method: object, config: Any) -> bool:
    return method in _OURS or method in extension_methods(config) or not uses_crosscard(config)
