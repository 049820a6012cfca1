"""Tells whether a server's operator chose crosscard for its sync. On any other server, the plugin changes nothing."""

import pkgutil
from typing import Any

from crosscard.integrations.vllm import BACKEND


def uses_backend(config: Any) -> bool:
    return getattr(getattr(config, "weight_transfer_config", None), "backend", None) == BACKEND


def extension_methods(config: Any) -> list[str]:
    name = config.parallel_config.worker_extension_cls
    return [member for member in dir(pkgutil.resolve_name(name)) if not member.startswith("_")] if name else []


def uses_crosscard(config: Any) -> bool:
    return uses_backend(config) or "crosscard_status" in extension_methods(config)
