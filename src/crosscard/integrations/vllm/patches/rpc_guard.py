"""Closes vLLM's own worker methods to HTTP callers, on servers that use crosscard.

In development mode, `/collective_rpc` calls any method of a worker, among them those that load weights from a path or
a hub of the caller's choosing.
"""

import os
from collections.abc import Callable
from typing import Any

import wrapt

from crosscard.integrations.patching import ALL_VLLM, Patch
from crosscard.integrations.vllm.opt_in import extension_members, uses_crosscard

RPC_GUARD = Patch(
    "rpc-guard",
    "vllm",
    ("vllm.entrypoints.serve.rpc.api_router", "vllm.entrypoints.serve.dev.rpc.api_router"),
    "In development mode, `/collective_rpc` must not reach the worker methods that load weights from anywhere.",
    ALL_VLLM,
    "refuse",
)
_OVERRIDE = "CROSSCARD_ALLOW_WORKER_RPC"


def install() -> None:
    from vllm import envs

    if envs.VLLM_SERVER_DEV_MODE and os.environ.get(_OVERRIDE) != "1":
        RPC_GUARD.apply()


@RPC_GUARD.wraps("engine_client")
def _engine_client(engine_of: Callable[[Any], Any], request: Any) -> Any:
    return _GuardedEngine(engine_of(request))


class _GuardedEngine(wrapt.ObjectProxy):  # type: ignore[misc,type-arg,unused-ignore]
    """The engine as that one route sees it. vLLM's other routes call workers as before."""

    async def collective_rpc(self, method: object, **call: Any) -> Any:
        from fastapi import HTTPException  # type: ignore[import-not-found,unused-ignore]

        config = self.vllm_config
        public = isinstance(method, str) and not method.startswith("_")
        if uses_crosscard(config) and not (public and method in extension_members(config)):
            raise HTTPException(
                403,
                f"crosscard refuses the worker method {method!r:.80}, as vLLM's own can load weights from anywhere. "
                f"To allow them, start the server with {_OVERRIDE}=1.",
            )
        return await self.__wrapped__.collective_rpc(method=method, **call)
