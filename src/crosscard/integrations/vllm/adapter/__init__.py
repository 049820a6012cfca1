"""The one LoRA adapter that syncs write, on a server with `--enable-lora`, and its probe. Neither has a file."""

from typing import Any

NAME = "crosscard-adapter"
BASE = "crosscard-base"
"""The name of the model without it."""
ID = 1 << 30
"""vLLM numbers other adapters from 1, and keeps the numbers in 32 bits. A probe's comes after this."""
BASE_ID = ID - 1
"""An engine takes this to mean no adapter."""
BARE = "_crosscard_bare"
"""The attribute that marks a request for the policy which was given no adapter."""
SLOT = "_crosscard_slot"
"""The attribute of vLLM's adapter manager that holds our `Slot`."""
PROBE = "_crosscard_probe"
"""The one that holds a `ProbeSlot`, while there is a probe."""


def request(name: str = NAME, number: int = ID) -> Any:
    from vllm.lora.request import LoRARequest

    return LoRARequest(name, number, name)


def probe_id(number: int) -> int:
    return ID + 1 + number


def probe_request(number: int) -> Any:
    return request(f"crosscard-probe-{number}", probe_id(number))


def is_probe(lora_request: Any) -> bool:
    return lora_request is not None and bool(lora_request.lora_int_id > ID)
