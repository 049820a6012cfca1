"""What `enable_trl` was given, for each `VLLMSync` that a trainer makes."""

from typing import Any

from crosscard.errors import UsageError
from crosscard.policy.adapter import checked_mode
from crosscard.trainer import keys
from crosscard.trainer.guard import PolicyGuard

chosen: dict[str, Any] = {"exclude": None, "rename": None, "check": "raise", "api_key": None, "lora": "auto"}
overlap = False


def choose(overlapping: object = ..., **given: Any) -> None:
    """Replace those that are given, and refuse a bad one now."""
    global overlap
    if overlapping is not ... and not isinstance(overlapping, bool):
        raise UsageError(f"overlap is {overlapping!r:.80}. Give True or False.")
    merged = chosen | {name: value for name, value in given.items() if value is not ...}
    guard = PolicyGuard(merged["exclude"], merged["rename"], merged["check"])
    keys.api_key(merged["api_key"], "VLLM_API_KEY")
    checked_mode(merged["lora"])
    chosen.update(merged, exclude=guard.names.exclude)
    overlap = overlap if overlapping is ... else overlapping
