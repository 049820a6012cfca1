"""The one LoRA adapter that syncs write, on a server with `--enable-lora`. It has no file behind it."""

from typing import Any

NAME = "crosscard-adapter"
ID = 1 << 30
"""vLLM numbers other adapters from 1, and keeps the numbers in 32 bits."""
SLOT = "_crosscard_slot"
"""The attribute of vLLM's adapter manager that holds our `Slot`."""


def request() -> Any:
    from vllm.lora.request import LoRARequest

    return LoRARequest(NAME, ID, NAME)
