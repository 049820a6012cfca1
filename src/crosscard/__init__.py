"""Run an RL trainer and a vLLM server on different cards, and keep their weights equal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from crosscard.errors import (
    ChecksumError,
    CrosscardError,
    DeadlineError,
    MismatchError,
    PeerLostError,
    ProtocolError,
    ResourceError,
    UsageError,
)

if TYPE_CHECKING:
    from crosscard.integrations.openrlhf import enable_openrlhf
    from crosscard.integrations.sglang.client import SGLangSync
    from crosscard.integrations.trl import enable_trl
    from crosscard.integrations.vllm.client import VLLMSync
    from crosscard.sync.format.manifest import TensorSpec
    from crosscard.sync.format.route import Route
    from crosscard.sync.receiver import Receiver, Target
    from crosscard.sync.report import Report
    from crosscard.sync.sender import Sender
    from crosscard.sync.sender.handle import Handle

__all__ = [
    "ChecksumError",
    "CrosscardError",
    "DeadlineError",
    "Handle",
    "MismatchError",
    "PeerLostError",
    "ProtocolError",
    "Receiver",
    "Report",
    "ResourceError",
    "Route",
    "SGLangSync",
    "Sender",
    "Target",
    "TensorSpec",
    "UsageError",
    "VLLMSync",
    "enable_openrlhf",
    "enable_trl",
]

# Loaded on first use, so that importing crosscard imports no torch.
_HOMES = {
    "Handle": "sync.sender.handle",
    "Receiver": "sync.receiver",
    "Report": "sync.report",
    "Route": "sync.format.route",
    "SGLangSync": "integrations.sglang.client",
    "Sender": "sync.sender",
    "Target": "sync.receiver",
    "TensorSpec": "sync.format.manifest",
    "VLLMSync": "integrations.vllm.client",
    "enable_openrlhf": "integrations.openrlhf",
    "enable_trl": "integrations.trl",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'crosscard' has no attribute {name!r}")
    try:
        home = import_module(f"crosscard.{_HOMES[name]}")
    except AttributeError as error:  # Python would report only that the name is missing
        raise ImportError(f"crosscard.{name} failed to load: {error}") from error
    return getattr(home, name)
