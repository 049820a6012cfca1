"""Tells whether a server's operator chose crosscard for its sync. On any other server, the plugin changes nothing."""

import inspect
import pkgutil
from functools import cache
from typing import Any

from crosscard.integrations.vllm import BACKEND

WORKER_CALL = "_crosscard_call"
"""The one method of a worker that an agent calls. It is private, so `/collective_rpc` does not reach it."""


def uses_backend(config: Any) -> bool:
    return getattr(getattr(config, "weight_transfer_config", None), "backend", None) == BACKEND


def extension_members(config: Any) -> frozenset[str]:
    return _members(config.parallel_config.worker_extension_cls)


def uses_crosscard(config: Any) -> bool:
    return uses_backend(config) or WORKER_CALL in extension_members(config)


def pauses_in_front_end(_: object = None) -> bool:
    """Whether the front end holds new requests back and waits for all the others, as in vLLM 0.14."""
    from vllm.engine.protocol import EngineClient

    return "mode" not in inspect.signature(EngineClient.pause_generation).parameters


@cache
def _members(name: str | None) -> frozenset[str]:
    return frozenset(dir(pkgutil.resolve_name(name)) if name else ())
